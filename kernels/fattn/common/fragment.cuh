// Every family keeps scores and outputs as the tensor cores lay out their sums: a warp owns 16 rows,
// and of every 8 columns a lane holds two neighbours in row lane / 4 and the same two 8 rows below.
#pragma once

#include "elements.cuh"

INLINE int lane_row(int half, int lane = lane_index()) { return lane / 4 + 8 * half; }
INLINE int lane_column(int lane = lane_index()) { return lane % 4 * 2; }

// The lane's j-th value in one of its two rows: its index in the fragment, and its column past lane_column().
INLINE constexpr int fragment_index(int half, int j) { return j / 2 * 4 + half * 2 + j % 2; }
INLINE constexpr int fragment_column(int j) { return j / 2 * 8 + j % 2; }

// Adds up a value of the four lanes that share a row.
INLINE float sum_over_row(float own) {
  const float pair = own + __shfl_xor_sync(ALL_LANES, own, 1);
  return pair + __shfl_xor_sync(ALL_LANES, pair, 2);
}

template <int N> INLINE void scale_fragment(float (&values)[N], float factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor;
}

// Sums have the layout of a product's left operand already, so weights need only be rounded.
template <int N> INLINE void pack_fragment(const float (&values)[N], u32 (&pairs)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = pack(values[2 * i], values[2 * i + 1]);
}

// Passes a fragment to the same lane of another warp. `address` is the lane's: a base + 16 x lane.
template <int N> INLINE void share_fragment(u32 address, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4)
    store_shared(address + i * 128, float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
}

template <int N> INLINE void read_fragment(u32 address, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 four = load_shared<float4>(address + i * 128);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}
