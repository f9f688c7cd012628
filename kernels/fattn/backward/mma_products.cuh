// A warp's five matrix products. Both operands of each come from shared memory.
#pragma once

#include "../ptx/gradients.cuh"
#include "mma_storage.cuh"

INLINE void multiply_add(float* d, const u32* a, u32 b0, u32 b1) {
#ifdef BF16
  mma<BF16>(d, a, b0, b1);
#else
  mma_k16_of_type(is_bf16(), d, a, b0, b1);
#endif
}

enum Side { LEFT, RIGHT };
enum SummedAxis { ALONG_ROWS, DOWN_COLUMNS };

// A warp's view of a tile of ROWS rows, as pieces that are STEP apart along the axis that is not summed.
template <Side SIDE, SummedAxis AXIS, int ROWS, int STEP> class Operand {
 public:
  INLINE Operand(u32 tile, u32 thread, u32 first_row, u32 first_column) {
    // The four matrices of a load go down first, or across first.
    constexpr bool DOWN_FIRST = (SIDE == LEFT) == (AXIS == ALONG_ROWS);
    const u32 row = DOWN_FIRST ? thread % 16 : thread % 8 + thread / 16 % 2 * 8;
    const u32 chunk = DOWN_FIRST ? thread / 16 % 2 : thread / 8 % 2;
    address = tile + swizzled_offset<ROWS>(first_row + row, first_column / 8 + chunk);
  }

  INLINE void load(u32 (&matrices)[4], int piece, int depth) const {
    if (AXIS == ALONG_ROWS) load_matrices(matrices, swizzled_step<ROWS>(address, piece * STEP, depth / 8));
    else load_matrices_transposed(matrices, swizzled_step<ROWS>(address, depth, piece * STEP / 8));
  }

 private:
  u32 address;
};

// `sums(block, piece)` gives the eight sums that a lane has of each 16 x 16 of the result.
template <int BLOCKS, int PIECES, int DEPTH, class Left, class Right, class Sums>
INLINE void multiply(const Left& left, const Right& right, Sums sums) {
#pragma unroll
  for (int depth = 0; depth < DEPTH; depth += 16) {
    u32 a[BLOCKS][4], b[4];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) left.load(a[block], block, depth);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      right.load(b, piece, depth);
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        multiply_add(sums(block, piece), a[block], b[0], b[1]);
        multiply_add(sums(block, piece) + 4, a[block], b[2], b[3]);
      }
    }
  }
}

INLINE int first_score_row(u32 thread) {
  return thread / 32 % SCORE_WARPS / (TILE_KEYS / SCORE_KEYS) * 16 * SCORE_BLOCKS;
}
INLINE int first_score_key(u32 thread) { return thread / 32 % (TILE_KEYS / SCORE_KEYS) * SCORE_KEYS; }

// Q K^T or d_out V^T.
template <int SIZE, int N>
INLINE void multiply_rows_by_keys(u32 rows, u32 keys, float (&sums)[SCORE_BLOCKS][N]) {
  const u32 thread = thread_from_here();
  multiply<SCORE_BLOCKS, N / 8, SIZE>(
      Operand<LEFT, ALONG_ROWS, TILE_ROWS, 16>(rows, thread, first_score_row(thread), 0),
      Operand<RIGHT, ALONG_ROWS, TILE_KEYS, 16>(keys, thread, first_score_key(thread), 0),
      [&](int block, int piece) { return sums[block] + 8 * piece; });
}

// dv += weights^T d_out, or dk += gradients^T Q. The left factor starts at `weight_column` of its tile.
template <int SIZE>
INLINE void sum_over_rows(int weight_column, u32 rows, WarpShare<TILE_KEYS, SIZE>& share) {
  using Share = WarpShare<TILE_KEYS, SIZE>;
  const u32 thread = thread_from_here(), first_key = weight_column + Share::first_row(thread);
  multiply<Share::BLOCKS, Share::PIECES, TILE_ROWS>(
      Operand<LEFT, DOWN_COLUMNS, TILE_ROWS, Share::ROW_STEP>(weight_tile(), thread, 0, first_key),
      Operand<RIGHT, DOWN_COLUMNS, TILE_ROWS, Share::COLUMN_STEP>(rows, thread, 0,
                                                                  Share::first_column(thread)),
      [&](int block, int piece) { return share.sums[block][piece]; });
}

// dq = gradients K, from K's `first_column` on.
INLINE void sum_over_keys(int first_column, WarpShare<TILE_ROWS, DQ_COLUMNS>& share) {
  using Share = WarpShare<TILE_ROWS, DQ_COLUMNS>;
  const u32 thread = thread_from_here();
  multiply<Share::BLOCKS, Share::PIECES, TILE_KEYS>(
      Operand<LEFT, ALONG_ROWS, TILE_ROWS, Share::ROW_STEP>(weight_tile(), thread, Share::first_row(thread),
                                                            TILE_KEYS),
      Operand<RIGHT, DOWN_COLUMNS, TILE_KEYS, Share::COLUMN_STEP>(k_tile(), thread, 0,
                                                                  first_column + Share::first_column(thread)),
      [&](int block, int piece) { return share.sums[block][piece]; });
}
