// A consumer's two matrix products. Each is only issued here, and lands at a later wgmma_wait.
#pragma once

#include "../common/descriptors.cuh"
#include "storage.cuh"

constexpr int OWN_QK_COLUMNS = QK_SIZE / COLUMN_GROUPS, OWN_V_COLUMNS = V_SIZE / COLUMN_GROUPS;

// scores = Q K^T over this consumer's columns, at which both addresses start.
INLINE void issue_scores(u32 q_rows, u32 k_tile, float (&scores)[TILE_KEYS / 2]) {
  const u64 q = matrix_descriptor(q_rows, 16), k = matrix_descriptor(k_tile, 16);
  wgmma_fence();
  wgmma_shared<BF16, TILE_KEYS, false>(scores, q, k);
#pragma unroll
  for (int column = 16; column < OWN_QK_COLUMNS; column += 16)
    wgmma_shared<BF16, TILE_KEYS, true>(scores, advance_descriptor(q, column_offset<TILE_ROWS>(column)),
                                        advance_descriptor(k, column_offset<TILE_KEYS>(column)));
  wgmma_commit();
}

// output += weights V
INLINE void issue_sum(u32 (&weights)[TILE_KEYS / 4], u32 v_tile, float (&output)[OWN_V_COLUMNS / 2]) {
  constexpr int WIDTH = OWN_V_COLUMNS < 128 ? OWN_V_COLUMNS : 128;
  const u64 v = matrix_descriptor(v_tile, TILE_KEYS * PANEL_ROW_BYTES);
  pin(weights), pin(output);
  wgmma_fence();
#pragma unroll
  for (int key = 0; key < TILE_KEYS; key += 16)
#pragma unroll
    for (int column = 0; column < OWN_V_COLUMNS; column += WIDTH)
      wgmma_registers<BF16, WIDTH>(
          output + column / 2, weights + key / 4,
          advance_descriptor(v, column_offset<TILE_KEYS>(column) + key * PANEL_ROW_BYTES));
  wgmma_commit();
}
