// A warp's two matrix products.
#pragma once

#include "storage.cuh"

// Loads from `address` + `blocks` x 16 rows. An offset inside an instruction must be a constant expression,
// so this bisects for it. Once the caller's loop is unrolled, only the one load is left.
template <bool TRANSPOSED, int FIRST = 0, int END = 16>
INLINE void load_block(u32 (&r)[4], u32 address, int blocks) {
  constexpr int MIDDLE = (FIRST + END) / 2, BYTES = 16 * PANEL_ROW_BYTES;
  if constexpr (FIRST < MIDDLE) {
    if (blocks < MIDDLE) load_block<TRANSPOSED, FIRST, MIDDLE>(r, address, blocks);
    else load_block<TRANSPOSED, MIDDLE, END>(r, address, blocks);
  } else {
    address += (blocks - FIRST) * BYTES;  // what lies beyond the last offset
    if constexpr (TRANSPOSED) load_matrices_transposed<FIRST * BYTES>(r, address);
    else load_matrices<FIRST * BYTES>(r, address);
  }
}

// The matrices at `swizzled_step<ROWS>(lanes, row, chunk)` in a tile, for a row that is a multiple of 16.
template <int ROWS, bool TRANSPOSED = false>
INLINE void load_step(u32 (&r)[4], u32 tile, u32 lanes, int row, int chunk) {
  load_block<TRANSPOSED>(r, tile + swizzled_step<ROWS>(lanes, 0, chunk % 8), (chunk / 8 * ROWS + row) / 16);
}

// scores = Q K^T for the warp's keys, which start at `first_key` of the tile.
INLINE void score_keys(u32 q_tile, u32 k_tile, int first_key, float (&scores)[ROW_BLOCKS][WARP_KEYS / 2]) {
  const int lane = lane_index();
  const u32 q_rows = q_tile + swizzled_offset<GROUP_ROWS>(lane % 16, lane / 16);
  u32 q[ROW_BLOCKS][4], k[4];
  if constexpr (WARP_KEYS == 8) {
    // A single sum would make every product wait for the one before.
    const u32 k_rows = swizzled_offset<TILE_KEYS>(first_key + lane % 8, lane / 8);
    float odd_steps[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < QK_SIZE / 8; chunk += 4) {
      load_matrices(k, k_tile + swizzled_step<TILE_KEYS>(k_rows, 0, chunk));
      load_matrices(q[0], swizzled_step<GROUP_ROWS>(q_rows, 0, chunk));
      mma<BF16>(scores[0], q[0], k[0], k[1]);
      load_matrices(q[0], swizzled_step<GROUP_ROWS>(q_rows, 0, chunk + 2));
      mma<BF16>(odd_steps, q[0], k[2], k[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[0][i] += odd_steps[i];
  } else {
    const u32 k_rows = swizzled_offset<TILE_KEYS>(first_key + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < QK_SIZE / 8; chunk += 2) {
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m)
        load_step<GROUP_ROWS>(q[m], 0, q_rows, 16 * m, chunk);
#pragma unroll
      for (int key = 0; key < WARP_KEYS; key += 16) {
        load_step<TILE_KEYS>(k, k_tile, k_rows, key, chunk);
#pragma unroll
        for (int m = 0; m < ROW_BLOCKS; ++m) {
          mma<BF16>(scores[m] + key / 2, q[m], k[0], k[1], chunk > 0);
          mma<BF16>(scores[m] + key / 2 + 4, q[m], k[2], k[3], chunk > 0);
        }
      }
    }
  }
}

// output += weights V for the warp's columns.
INLINE void sum_values(u32 v_tile, int first_column, const u32 (&weights)[ROW_BLOCKS][TILE_KEYS / 4],
                       float (&output)[ROW_BLOCKS][WARP_COLUMNS / 2]) {
  const u32 v_rows = swizzled_offset<TILE_KEYS>(lane_index() % 16, first_column / 8 + lane_index() / 16);
#pragma unroll
  for (int key = 0; key < TILE_KEYS; key += 16)
#pragma unroll
    for (int chunk = 0; chunk < WARP_COLUMNS / 8; chunk += 2) {
      u32 v[4];
      load_step<TILE_KEYS, true>(v, v_tile, v_rows, key, chunk);
#pragma unroll
      for (int m = 0; m < ROW_BLOCKS; ++m) {
        mma<BF16>(output[m] + 4 * chunk, weights[m] + key / 4, v[0], v[1]);
        mma<BF16>(output[m] + 4 * chunk + 4, weights[m] + key / 4, v[2], v[3]);
      }
    }
}
