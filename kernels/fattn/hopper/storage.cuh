// The Hopper kernel's tile shape, and what its warps share.
#pragma once

#include "../common/key_walk.cuh"
#include "../common/tma_pipeline.cuh"

constexpr int CONSUMERS = ROW_GROUPS * COLUMN_GROUPS;
constexpr int THREADS = WARPGROUP * (1 + CONSUMERS);
constexpr int TILE_ROWS = 64 * ROW_GROUPS;
constexpr int STAGES = 2;
constexpr bool STAGED_OUTPUT = QK_SIZE <= 128;  // wider heads leave no shared memory for a TMA store
static_assert(COLUMN_GROUPS == 1 || (COLUMN_GROUPS == 2 && ROW_GROUPS == 1));
static_assert(QK_SIZE / COLUMN_GROUPS % PANEL_COLUMNS == 0 && V_SIZE / COLUMN_GROUPS % PANEL_COLUMNS == 0);

constexpr u32 Q_BYTES = TILE_ROWS * QK_SIZE * 2;
constexpr u32 K_BYTES = TILE_KEYS * QK_SIZE * 2;
constexpr u32 V_BYTES = TILE_KEYS * V_SIZE * 2;
constexpr u32 OUTPUT_BYTES = STAGED_OUTPUT ? TILE_ROWS * V_SIZE * 2 : 0;
constexpr u32 WARP_SCORE_BYTES = 16 * TILE_KEYS * 4;
constexpr u32 SCORE_BYTES = COLUMN_GROUPS > 1 ? 2 * 4 * CONSUMERS * WARP_SCORE_BYTES : 0;

// The producer describes each key tile in one word: its first key, with these flags in the low bits.
constexpr u32 EDGE_TILE = 1, MIXED_TILE = 2, LAST_TILE = 4, TILE_FLAGS = 7;
static_assert(TILE_KEYS % 16 == 0);

// What the consumers are to do with a work item.
enum Order : int { ATTEND, WRITE_EMPTY_ROWS, STOP };

struct Storage {
  static constexpr u32 ALIGNMENT = 1024;  // the swizzle repeats every 8 rows
  // The scheduler is one item ahead of the producer, and a consumer's epilogue may be two behind it.
  static constexpr u32 ITEM_COPIES = 4;
  static constexpr u32 K = Q_BYTES, V = K + STAGES * K_BYTES, OUTPUT = V + STAGES * V_BYTES;
  static constexpr u32 SCORES = OUTPUT + OUTPUT_BYTES, ITEMS = SCORES + SCORE_BYTES;
  static constexpr u32 BARRIERS = ITEMS + ITEM_COPIES * sizeof(WorkItem);
  static constexpr u32 ZEROING_BARRIER = BARRIERS + 16 * (2 + 2 * STAGES);
  static constexpr u32 TILE_NOTES = ZEROING_BARRIER + 8, ORDER = TILE_NOTES + 4 * STAGES;
  static constexpr u32 BYTES = ORDER + 4 + ALIGNMENT;

  u32 base = (shared_base() + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;

  INLINE u32 q() const { return base; }
  INLINE u32 k(u32 use) const { return base + K + use % STAGES * K_BYTES; }
  INLINE u32 v(u32 use) const { return base + V + use % STAGES * V_BYTES; }
  INLINE u32 tile_note(u32 use) const { return base + TILE_NOTES + use % STAGES * 4; }
  INLINE u32 item(u32 use) const { return base + ITEMS + use % ITEM_COPIES * sizeof(WorkItem); }
  INLINE u32 order() const { return base + ORDER; }
  INLINE u32 output(int warp) const { return base + OUTPUT + warp * 16 * V_SIZE * 2; }
  INLINE u32 scores(u32 use, int warp) const {
    return base + SCORES + (use % 2 * 4 * CONSUMERS + warp) * WARP_SCORE_BYTES;
  }
  INLINE u32 zeroing_barrier() const { return base + ZEROING_BARRIER; }

  INLINE Channel<1, 4 * CONSUMERS> q_channel() const { return {base + BARRIERS}; }
  INLINE Channel<STAGES, 4 * CONSUMERS> k_channel() const { return {base + BARRIERS + 16}; }
  INLINE Channel<STAGES, 4 * CONSUMERS> v_channel() const { return {base + BARRIERS + 16 * (1 + STAGES)}; }
  INLINE Channel<1, 1> item_channel() const { return {base + BARRIERS + 16 * (1 + 2 * STAGES)}; }
};
static_assert(Storage::BYTES <= 227 * 1024);
