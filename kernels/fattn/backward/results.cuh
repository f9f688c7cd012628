// Takes a warp's sums from its registers to global memory.
#pragma once

#include "../common/fragment.cuh"
#include "../ptx/gradients.cuh"
#include "key_item.cuh"

// Adds 16 rows to dq, from `tile_row` of the tile that starts at `first_row`. Piece i has 16 columns from
// `first_column` + i x STEP.
//
// A branch would keep the assembler from spreading the additions among other work. So the sums are as wide
// as the tile, and rows past the end, which are zeros, are added to the tile's first rows.
template <int STEP, int PIECES>
INLINE void add_to_dq(const Gradients& g, int first_row, int tile_row, int first_column,
                      const float (&pieces)[PIECES][8]) {
  const KeyItem& item = saved_item();
  const u32 row = first_row + (first_row + tile_row < item.row_end ? tile_row : 0);
  char* sums = item.dq_sums + u64(row / BLOCK_ROWS) * g.dq_block_bytes +
               (first_column * DQ_COLUMN_BYTES + thread_from_here() % 32 * 4);
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
    for (int i = 0; i < 8; ++i)
      reduce_add(sums + piece * STEP * DQ_COLUMN_BYTES + i * DQ_VALUE_BYTES, pieces[piece][i]);
}

// Calls `store(column, left, right)` for the lane's pairs in one of its two rows, up to `columns`.
template <int STEP, int PIECES, class Store>
INLINE void for_each_pair(const float (&pieces)[PIECES][8], int half, int columns, Store store) {
#pragma unroll
  for (int pair = 0; pair < 2 * PIECES; ++pair) {
    const int column = pair / 2 * STEP + pair % 2 * 8;
    const float* values = pieces[pair / 2] + fragment_index(half, pair % 2 * 2);
    if (column < columns) store(column, values[0], values[1]);
  }
}

// Writes 16 keys of dk or dv from `tile_key` on, or their split's partial sums. Pieces are as above.
template <bool VALUES, int STEP, int PIECES>
INLINE void store_key_gradients(const Problem& p, const Gradients& g, int tile_key, int first_column,
                                float (&pieces)[PIECES][8]) {
  const KeyItem& item = saved_item();
  const WorkItem& own = item.sequence;
  const Strides& strides = VALUES ? g.dv_strides : g.dk_strides;
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) scale_fragment(pieces[piece], VALUES ? g.dv_scale : g.dqk_scale);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = tile_key + lane_row(half, thread_from_here() % 32);
    const int columns = key < item.stored_keys ? (VALUES ? p.v_size : p.qk_size) - first_column : 0;
    const i64 offset = strides.offset(own.kv_batch, own.kv_offset + item.first_key + key, own.kv_head) +
                       2 * (first_column + lane_column(thread_from_here()));
    const i64 split_bytes = 4 * (VALUES ? g.dv_elements : g.dk_elements);
    char* const result = (VALUES ? g.dv : g.dk) + offset;
    char* const partial = (VALUES ? g.dv_partials : g.dk_partials) + own.split * split_bytes + 2 * offset;
    if (p.splits > 1)
      for_each_pair<STEP>(pieces, half, columns,
                          [&](int at, float a, float b) { store_global(partial + 4 * at, float2{a, b}); });
    else
      for_each_pair<STEP>(pieces, half, columns,
                          [&](int at, float a, float b) { store_global(result + 2 * at, pack(a, b)); });
  }
}
