// A consumer's five matrix products. Each is only issued here, and lands at a later wgmma_wait.
//
// Scores are transposed, with a row for each key. So the weights and their gradients are already the left
// factors of dv and dk, and can stay in registers.
#pragma once

#include "../common/descriptors.cuh"
#include "storage.cuh"

// A place in a tile of ROWS rows, for wgmma.
template <int ROWS> struct Operand {
  static constexpr u32 PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  u64 descriptor;

  // Copy number `copy` of a tile of `bytes`.
  static INLINE Operand of(u64 origin, u32 offset, u32 copy = 0, u32 bytes = 0) {
    return {origin + offset / 16 + u64(copy) * (bytes / 16)};
  }

  INLINE Operand down(u32 rows) const { return {descriptor + u64(rows) * (PANEL_ROW_BYTES / 16)}; }
  INLINE Operand across(u32 panels) const { return {descriptor + u64(panels) * (PANEL_BYTES / 16)}; }
  // These complete the descriptor, for a product that sums over 16 rows or over 16 columns.
  INLINE u64 at_row(int row) const { return down(row).descriptor + (PANEL_BYTES / 16 << 16); }
  INLINE u64 at_column(int column) const { return descriptor + (column_offset<ROWS>(column) / 16 | 1 << 16); }
};

using ByKey = Operand<TILE_KEYS>;
using ByRow = Operand<TILE_ROWS>;

// The tiles of one use of the stages, from the descriptor of the first.
struct Operands {
  u64 origin;
  u32 stage;

  // The compiler is told the bits of neither. It would set each half of every descriptor apart, or keep them
  // all in registers, where one 64-bit addition does.
  INLINE Operands(u64 first_tile, u32 use) : origin(first_tile), stage(from_here(use % 2)) {
    asm volatile("" : "+l"(origin));
  }

  INLINE ByKey k() const { return ByKey::of(origin, 0); }
  INLINE ByKey v() const { return ByKey::of(origin, Storage::V); }
  INLINE ByRow q() const { return ByRow::of(origin, Storage::Q, stage, Q_BYTES); }
  INLINE ByRow d_out() const {
    return ByRow::of(origin, Storage::D_OUT, D_OUT_STAGES > 1 ? stage : 0, D_OUT_BYTES);
  }
  INLINE ByKey weights() const { return ByKey::of(origin, Storage::WEIGHTS, stage, SCORE_BYTES); }
  INLINE ByKey gradients() const { return ByKey::of(origin, Storage::GRADIENTS, stage, SCORE_BYTES); }
};
static_assert(Q_STAGES == 2);

// K Q^T or V d_out^T.
template <int SIZE> INLINE void issue_keys_by_rows(ByKey keys, ByRow rows, float (&sums)[SCORE_ROWS / 2]) {
  wgmma_fence();
  wgmma_shared<BF16, SCORE_ROWS, false>(sums, keys.at_column(0), rows.at_column(0));
#pragma unroll
  for (int column = 16; column < SIZE; column += 16)
    wgmma_shared<BF16, SCORE_ROWS, true>(sums, keys.at_column(column), rows.at_column(column));
  wgmma_commit();
}

// dv += weights d_out, or dk += gradients Q, over the rows of the consumer's own scores.
template <int N>
INLINE void issue_sum_over_rows(u32 (&scores)[SCORE_ROWS / 4], ByRow rows, float (&sums)[N]) {
  pin(scores), pin(sums);
  wgmma_fence();
#pragma unroll
  for (int row = 0; row < SCORE_ROWS; row += 16)
    wgmma_registers<BF16, 2 * N>(sums, scores + row / 4, rows.at_row(row));
  wgmma_commit();
}

// The same over the whole tile's rows, whose scores are in shared memory.
template <int N> INLINE void issue_sum_over_rows(ByKey scores, ByRow rows, float (&sums)[N]) {
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int row = 0; row < TILE_ROWS; row += 16)
    wgmma_shared<BF16, 2 * N, true, false, true>(sums, scores.at_column(row), rows.at_row(row));
  wgmma_commit();
}

// One piece of dq = gradients^T K.
INLINE void issue_sum_over_keys(Operands tiles, u32 piece, float (&sums)[32]) {
  static_assert(TILE_ROWS == 64 || DQ_PANELS == 1, "the pieces lie in one line");
  const ByKey gradients = tiles.gradients().across(DQ_PANELS > 1 ? 0 : piece);
  const ByKey keys = tiles.k().across(DQ_PANELS > 1 ? piece : 0);
  wgmma_fence();
  wgmma_shared<BF16, 64, false, true, true>(sums, gradients.at_row(0), keys.at_row(0));
#pragma unroll
  for (int key = 16; key < TILE_KEYS; key += 16)
    wgmma_shared<BF16, 64, true, true, true>(sums, gradients.at_row(key), keys.at_row(key));
  wgmma_commit();
}
