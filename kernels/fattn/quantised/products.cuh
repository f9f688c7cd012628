// A warp's two matrix products, straight from quantised rows: each lane dequantises its own operands.
#pragma once

#include "../common/fragment.cuh"
#include "../common/work_item.cuh"
#include "pairs.cuh"
#include "rows.cuh"

// The blocks of each row that a product takes. `first` is a multiple of 4, and `count` may be 0 or less.
struct Blocks {
  int first, count;
};

// q4_0 and fp8 become fp16 in far fewer instructions than bf16, so their products are in fp16 whatever Q is.
// q8_0 does not, since fp16 cannot span both its largest and its smallest values.
INLINE constexpr bool multiplies_in_bf16(int format) { return BF16 && (format == PLAIN || format == Q8_0); }

// What a product's sums still have to be multiplied by.
INLINE float remaining_factor(const CacheScales& scales, bool values, const WorkItem& item) {
  return format_of(values) == Q4_0 ? Q4_0_HEADROOM : scales.of(values, item.batch, item.kv_head);
}

// Eight columns of a query, or zeros beyond the tile's rows or the head.
INLINE uint4 load_query_chunk(const Problem& p, const WorkItem& item, int tile_row, int column) {
  const char* row;
  if (!query_address(p, item, tile_row, row) || column >= p.qk_size) return {};
  return is_strided() ? gather_chunk(row + column * p.q_strides.column, p.q_strides.column)
                      : load_global<uint4>(row + 2 * column);
}

// A score's terms may be summed in any order, so a lane takes the same eight neighbouring columns of each
// block from Q and from K.
template <int BLOCKS>
struct Queries {
  const Blocks blocks;
  uint4 columns[2][BLOCKS];
  float factors[2];  // for each row's scores

  // `load` takes a row of the tile and a column, and gives what load_query_chunk would.
  template <class Load>
  INLINE Queries(Blocks own, float k_factor, Load load) : blocks(own), factors{k_factor, k_factor} {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block)
        columns[half][block] =
            load(lane_row(half), (blocks.first + block) * BLOCK_VALUES + lane_index() % 4 * 8);
    if (BF16 && !multiplies_in_bf16(format_of(false))) convert_to_f16(0), convert_to_f16(1);
  }

  // A power of two brings the row's largest value near 2^14. All within 2^-31 of that stay exact.
  INLINE void convert_to_f16(int half) {
    u32 exponents = 0x10000000;  // so that both powers below are normal numbers
    for_each_pair(half, [&](u32& pair) {
      exponents = max(exponents, max(pair & 0x7F800000, pair << 16 & 0x7F800000));
    });
    exponents = max(exponents, __shfl_xor_sync(ALL_LANES, exponents, 1));
    exponents = max(exponents, __shfl_xor_sync(ALL_LANES, exponents, 2));
    const u32 inverse = exponents - (14 << 23);
    const float power = __uint_as_float((254 << 23) - inverse);
    for_each_pair(half, [&](u32& pair) {
      pair = pack_f16(bf16_to_float(u16(pair)) * power, bf16_to_float(u16(pair >> 16)) * power);
    });
    factors[half] *= __uint_as_float(inverse);
  }

  template <class Use>
  INLINE void for_each_pair(int half, Use use) {
#pragma unroll
    for (uint4& chunk : columns[half]) use(chunk.x), use(chunk.y), use(chunk.z), use(chunk.w);
  }
};

// scores = Q K^T, for N x 2 keys.
template <Format FORMAT, int BLOCKS, int RUN, int N>
INLINE void score_keys(const Queries<BLOCKS>& q, SharedRows<RUN> keys, float (&scores)[N]) {
  constexpr bool BFLOAT = multiplies_in_bf16(FORMAT);
  const u32 lane = thread_from_here() % 32;
  const u32 first_row = from_here(keys.first + q.blocks.first * block_bytes(FORMAT) + lane / 4 * keys.pitch);
#pragma unroll
  for (int key = 0; key < 2 * N; key += 8) {
    const AlongRow<FORMAT, BFLOAT> row(first_row + keys.offset(key), lane % 4);
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      if (block >= q.blocks.count) break;
      const uint4 upper = q.columns[0][block], lower = q.columns[1][block], k = row.read(block);
      const u32 first[4] = {upper.x, lower.x, upper.y, lower.y},
                second[4] = {upper.z, lower.z, upper.w, lower.w};
      mma<BFLOAT>(scores + key / 2, first, k.x, k.y);
      mma<BFLOAT>(scores + key / 2, second, k.z, k.w);
    }
  }
  if constexpr (FORMAT == FP8 || BFLOAT != BF16)
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] *= q.factors[i / 2 % 2];
}

// output += weights V. Of every 16 columns, the output's first eight are V's even ones, and then come the
// odd.
template <Format FORMAT, int N, int RUN, int SUMS>
INLINE void sum_values(const float (&weights)[N], Blocks blocks, SharedRows<RUN> values,
                       float (&output)[SUMS]) {
  constexpr bool BFLOAT = multiplies_in_bf16(FORMAT);
  using Rows = AcrossRows<FORMAT, BFLOAT>;
  const u32 lane = thread_from_here() % 32;
  const u32 row =
      from_here(values.first + blocks.first * block_bytes(FORMAT) + lane_column(lane) * values.pitch);
  const u32 own = from_here(row + Rows::unit_offset(lane / 4));
#pragma unroll
  for (int key = 0; key < 2 * N; key += 16) {
    u32 rounded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = weights + key / 2 + 2 * i;
      rounded[i] = BFLOAT ? pack_bf16(pair[0], pair[1]) : pack_f16(pair[0], pair[1]);
    }
    const Rows near_rows(row + values.offset(key), own + values.offset(key), values.pitch);
    const Rows far_rows(row + values.offset(key + 8), own + values.offset(key + 8), values.pitch);
#pragma unroll
    for (int block = 0; block < 2 * SUMS / BLOCK_VALUES; ++block) {
      if (block >= blocks.count) break;
      const uint4 near = near_rows.read(block), far = far_rows.read(block);
      float* sums = output + 16 * block;
      mma<BFLOAT>(sums, rounded, near.x, far.x);
      mma<BFLOAT>(sums + 4, rounded, near.y, far.y);
      mma<BFLOAT>(sums + 8, rounded, near.z, far.z);
      mma<BFLOAT>(sums + 12, rounded, near.w, far.w);
    }
  }
}
