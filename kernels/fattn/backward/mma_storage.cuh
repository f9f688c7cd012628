// How the mma.sync kernel divides its tile among warps, and its shared memory: the saved work item, K, V, the
// weights beside the scores' gradients, and then one or two stages of Q, d_out and their rows' terms.
#pragma once

#include "../common/swizzle.cuh"
#include "key_item.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS;

INLINE constexpr int at_least(int least, int value) { return value < least ? least : value; }

// Scores. A warp takes at least 16 x 16 of them, so a small tile leaves some warps without any.
constexpr int SCORE_AREA = at_least(16 * 16, TILE_ROWS * TILE_KEYS / WARPS);
constexpr int SCORE_BLOCKS = SCORE_AREA >= 32 * 32 ? 2 : 1;  // of 16 rows
constexpr int SCORE_KEYS = SCORE_AREA / (16 * SCORE_BLOCKS);
constexpr int SCORE_WARPS = TILE_ROWS * TILE_KEYS / SCORE_AREA;

// More columns of dq at once would not fit beside dk and dv.
constexpr int DQ_COLUMNS = QK_SIZE < 256 ? QK_SIZE : 256;

// A gradient of ROWS x COLUMNS is dealt to the warps in pieces of 16 x 16, in turn along both axes.
template <int ROWS, int COLUMNS> struct WarpShare {
  static constexpr int ROW_WARPS = at_least(1, at_least(ROWS / 32, WARPS * 16 / COLUMNS));
  static constexpr int COLUMN_WARPS = WARPS / ROW_WARPS;
  static constexpr int ROW_STEP = 16 * ROW_WARPS, COLUMN_STEP = 16 * COLUMN_WARPS;
  static constexpr int BLOCKS = ROWS / ROW_STEP, PIECES = COLUMNS / COLUMN_STEP;
  static_assert(BLOCKS * ROW_STEP == ROWS && PIECES * COLUMN_STEP == COLUMNS);

  float sums[BLOCKS][PIECES][8] = {};

  static INLINE int first_row(u32 thread) { return thread / 32 % WARPS / COLUMN_WARPS * 16; }
  static INLINE int first_column(u32 thread) { return thread / 32 % COLUMN_WARPS * 16; }
};

constexpr u32 K_BYTES = TILE_KEYS * QK_SIZE * 2, V_BYTES = TILE_KEYS * V_SIZE * 2;
constexpr u32 Q_BYTES = TILE_ROWS * QK_SIZE * 2, D_OUT_BYTES = TILE_ROWS * V_SIZE * 2;
constexpr u32 TERMS_BYTES = TILE_ROWS * sizeof(RowTerms);
constexpr u32 FIXED_BYTES = ITEM_BYTES + K_BYTES + V_BYTES + TILE_ROWS * 2 * TILE_KEYS * 2;
constexpr u32 STAGE_BYTES = Q_BYTES + D_OUT_BYTES + TERMS_BYTES;
static_assert(QK_SIZE % PANEL_COLUMNS == 0 && V_SIZE % PANEL_COLUMNS == 0 &&
              2 * TILE_KEYS % PANEL_COLUMNS == 0);
static_assert(ITEM_BYTES % PANEL_ROW_BYTES == 0 && TERMS_BYTES % PANEL_ROW_BYTES == 0,
              "the swizzle XORs addresses");

INLINE int stages() { return MIN_STAGES == MAX_STAGES ? MIN_STAGES : PTXWHEEL_CONSTANT(STAGES); }

INLINE u32 k_tile() { return shared_base() + ITEM_BYTES; }
INLINE u32 v_tile() { return k_tile() + K_BYTES; }
// The scores' gradients are this tile's columns from TILE_KEYS on.
INLINE u32 weight_tile() { return v_tile() + V_BYTES; }

// `stage` is 0 or STAGE_BYTES.
INLINE u32 q_tile(u32 stage) { return shared_base() + FIXED_BYTES + stage; }
INLINE u32 d_out_tile(u32 stage) { return q_tile(stage) + Q_BYTES; }
INLINE u32 terms_tile(u32 stage) { return d_out_tile(stage) + D_OUT_BYTES; }
