// The layout of a 16-bit tile in shared memory: panels of 64 columns, one after another. In a panel each
// row takes 128 bytes, and its 16-byte chunks are permuted by the row, so that reading down a column
// of chunks meets every bank once. This is TMA's 128-byte swizzle.
#pragma once

#include "types.cuh"

constexpr int PANEL_COLUMNS = 64;
constexpr u32 PANEL_ROW_BYTES = 128;

// Of the 8 columns from 8 x chunk.
template <int ROWS> INLINE u32 swizzled_offset(u32 row, u32 chunk) {
  return (chunk / 8 * ROWS + row) * PANEL_ROW_BYTES + ((chunk ^ row) % 8) * 16;
}

// Moves a swizzled address down by whole groups of 8 rows, and right by `chunks`, which must share no
// bit with the chunk it started from. With constant steps, all but an XOR folds into the instruction.
template <int ROWS> INLINE u32 swizzled_step(u32 address, int rows, int chunks) {
  return (address ^ chunks % 8 * 16) + (chunks / 8 * ROWS + rows) * PANEL_ROW_BYTES;
}
