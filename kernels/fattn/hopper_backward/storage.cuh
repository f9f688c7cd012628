// How Hopper's backward kernel divides a tile, and what its warps share.
#pragma once

#include "../backward/key_item.cuh"
#include "../common/tma_pipeline.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, THREADS = WARPGROUP * (1 + CONSUMERS);

// A consumer takes the scores of 64 keys and SCORE_ROWS rows at a time. Two that share their keys take
// different rows, and then need each other's weights.
constexpr bool SHARES_KEYS = TILE_KEYS == 64;
constexpr int COLUMN_GROUPS = SHARES_KEYS ? CONSUMERS : 1;
constexpr int PASSES = TILE_ROWS / COLUMN_GROUPS / SCORE_ROWS;
constexpr int OWN_QK_COLUMNS = QK_SIZE / COLUMN_GROUPS, OWN_V_COLUMNS = V_SIZE / COLUMN_GROUPS;
static_assert(!SHARES_KEYS || QK_SIZE == V_SIZE);
static_assert(SHARES_KEYS ? TILE_ROWS == CONSUMERS * SCORE_ROWS : TILE_KEYS == CONSUMERS * 64);

// A tile's dq is summed in pieces of 64 rows and 64 columns, of which a warp has one block of rows.
constexpr int DQ_PANELS = QK_SIZE / PANEL_COLUMNS, DQ_PIECES = TILE_ROWS / 64 * DQ_PANELS;
constexpr u32 STAGING_BYTES = PANEL_COLUMNS * DQ_COLUMN_BYTES;

constexpr int Q_STAGES = 2, D_OUT_STAGES = SHARES_KEYS ? 1 : 2;
constexpr u32 K_BYTES = TILE_KEYS * QK_SIZE * 2, V_BYTES = TILE_KEYS * V_SIZE * 2;
constexpr u32 Q_BYTES = TILE_ROWS * QK_SIZE * 2, D_OUT_BYTES = TILE_ROWS * V_SIZE * 2;
constexpr u32 SCORE_BYTES = TILE_KEYS * TILE_ROWS * 2;
constexpr u32 TERMS_BYTES = TILE_ROWS * sizeof(RowTerms);

// What the consumers are to do with a work item.
enum Order : int { DIFFERENTIATE, WRITE_ZEROS, STOP };

// The producer's description of a tile of rows.
constexpr u32 EDGE_TILE = 1, MIXED_TILE = 2, LAST_TILE = 4;
struct alignas(16) TileNote {
  char* dq_sums;
  int rows;  // the later ones see none of the keys, and may not exist
  u32 flags;
  int first_query, head;
  const char* row_maxima;  // null if they are all 0
};

// The swizzle repeats every 8 rows. This names the same memory as `dynamic_shared`, and aligns it.
constexpr u32 ALIGNMENT = 8 * PANEL_ROW_BYTES;
extern __shared__ __align__(ALIGNMENT) char aligned_shared[];

template <class T> INLINE T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The saved work item comes first, as in the other families, and then the producer's next one.
struct Storage {
  static constexpr u32 V = K_BYTES, Q = V + V_BYTES, D_OUT = Q + Q_STAGES * Q_BYTES;
  // Two copies let a consumer write a tile's scores while the other still reads the last tile's.
  static constexpr u32 GRADIENTS = D_OUT + D_OUT_STAGES * D_OUT_BYTES, WEIGHTS = GRADIENTS + 2 * SCORE_BYTES;
  static constexpr u32 STAGING = WEIGHTS + (SHARES_KEYS ? 2 * SCORE_BYTES : 0);
  static constexpr u32 TERMS = STAGING + CONSUMER_WARPS * STAGING_BYTES;
  static constexpr u32 NOTES = TERMS + Q_STAGES * TERMS_BYTES;
  static constexpr u32 BARRIERS = NOTES + Q_STAGES * sizeof(TileNote);
  static constexpr u32 ZEROING_BARRIER = BARRIERS + 16 * (1 + Q_STAGES + D_OUT_STAGES);
  static constexpr u32 ORDER = ZEROING_BARRIER + 8, BYTES = ALIGNMENT + ORDER + 4;

  u32 base = u32(__cvta_generic_to_shared(aligned_shared)) + ALIGNMENT;

  INLINE u32 k() const { return base; }
  INLINE u32 v() const { return base + V; }
  INLINE u32 q(u32 use) const { return base + Q + use % Q_STAGES * Q_BYTES; }
  INLINE u32 d_out(u32 use) const { return base + D_OUT + use % D_OUT_STAGES * D_OUT_BYTES; }
  // These two have a row for each key, and a column for each query.
  INLINE u32 gradients(u32 use) const { return base + GRADIENTS + use % 2 * SCORE_BYTES; }
  INLINE u32 weights(u32 use) const { return base + WEIGHTS + use % 2 * SCORE_BYTES; }
  INLINE u32 staging(int warp) const { return base + STAGING + warp * STAGING_BYTES; }
  INLINE u32 terms(u32 use) const { return base + TERMS + use % Q_STAGES * TERMS_BYTES; }
  INLINE TileNote& note(u32 use) const { return shared_pointer<TileNote>(base + NOTES)[use % Q_STAGES]; }
  INLINE u32 order() const { return base + ORDER; }
  INLINE u32 zeroing_barrier() const { return base + ZEROING_BARRIER; }

  // K, V and the order come with the item. The terms and the note come with Q.
  INLINE Channel<1, CONSUMER_WARPS> item_channel() const { return {base + BARRIERS}; }
  INLINE Channel<Q_STAGES, CONSUMER_WARPS> q_channel() const { return {base + BARRIERS + 16}; }
  INLINE Channel<D_OUT_STAGES, CONSUMER_WARPS> d_out_channel() const {
    return {base + BARRIERS + 16 * (1 + Q_STAGES)};
  }
};
static_assert(Storage::BYTES <= 227 * 1024);
