// A warp's two matrix products, straight from quantised rows: each lane dequantises its own operands.
#pragma once

#include "../common/fragment.cuh"
#include "../common/work_item.cuh"
#include "pairs.cuh"
#include "rows.cuh"

constexpr int QK_BLOCKS = QK_SIZE / BLOCK_VALUES, V_BLOCKS = V_SIZE / BLOCK_VALUES;

// A score's terms may be summed in any order, so a lane takes the same eight neighbouring columns of each
// block from Q and from K.
struct Queries {
  uint4 columns[2][QK_BLOCKS];

  INLINE Queries(const Problem& p, const WorkItem& item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* row;
      const bool readable = query_address(p, item, lane_row(half), row);
#pragma unroll
      for (int block = 0; block < QK_BLOCKS; ++block) {
        const int column = block * BLOCK_VALUES + lane_index() % 4 * 8;
        uint4& chunk = columns[half][block] = {};
        if (!readable || column >= p.qk_size) continue;
        chunk = is_strided() ? gather_chunk(row + column * p.q_strides.column, p.q_strides.column)
                             : load_global<uint4>(row + 2 * column);
      }
    }
  }
};

// scores = Q K^T, for the N x 2 keys whose rows start at `keys`.
template <Format FORMAT, int N> INLINE void score_keys(const Queries& q, u32 keys, u32 pitch, float (&scores)[N]) {
  const u32 row = keys + lane_index() / 4 * pitch;
#pragma unroll
  for (int block = 0; block < QK_BLOCKS; ++block) {
    if (block * BLOCK_VALUES >= RowShape(false).size) break;
    const uint4 upper = q.columns[0][block], lower = q.columns[1][block];
    const u32 first[4] = {upper.x, lower.x, upper.y, lower.y}, second[4] = {upper.z, lower.z, upper.w, lower.w};
#pragma unroll
    for (int key = 0; key < 2 * N; key += 8) {
      const uint4 k = read_along_row<FORMAT>(row + key * pitch, block, lane_index() % 4);
      mma<BF16>(scores + key / 2, first, k.x, k.y);
      mma<BF16>(scores + key / 2, second, k.z, k.w);
    }
  }
}

// output += weights V. Of every 16 columns, the output's first eight are V's even ones, and then come the odd.
template <Format FORMAT, int N>
INLINE void sum_values(const u32 (&weights)[N], u32 values, u32 pitch, float (&output)[V_SIZE / 2]) {
  const u32 row = values + lane_column() * pitch, unit = lane_index() / 4;
#pragma unroll
  for (int block = 0; block < V_BLOCKS; ++block) {
    if (block * BLOCK_VALUES >= RowShape(true).size) break;
#pragma unroll
    for (int key = 0; key < 4 * N; key += 16) {
      const uint4 near = read_across_rows<FORMAT>(row + key * pitch, row + (key + 1) * pitch, block, unit);
      const uint4 far = read_across_rows<FORMAT>(row + (key + 8) * pitch, row + (key + 9) * pitch, block, unit);
      float* sums = output + 16 * block;
      mma<BF16>(sums, weights + key / 4, near.x, far.x);
      mma<BF16>(sums + 4, weights + key / 4, near.y, far.y);
      mma<BF16>(sums + 8, weights + key / 4, near.z, far.z);
      mma<BF16>(sums + 12, weights + key / 4, near.w, far.w);
    }
  }
}
