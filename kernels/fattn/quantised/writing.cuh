// Quantises a block of 32 values, one from each lane of a warp, with the arithmetic of ggml's reference code.
#pragma once

#include "formats.cuh"

// Rounds to nearest even, and saturates.
INLINE u8 float_to_e4m3(float x) {
  if (x != x) return 0x7F;
  const float magnitude = fminf(fabsf(x), 448.0f);
  const u32 bits = __float_as_uint(magnitude);
  const u32 normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return u8(__float_as_uint(x) >> 24 & 0x80 |
            (magnitude < 0x1p-6f ? __float2uint_rn(magnitude * 512.0f) : normal));
}

// The first of the values with the largest magnitude. NaN counts as the largest.
INLINE float extreme_value(float x) {
  const u32 magnitude = __float_as_uint(fabsf(x));
  u32 largest = magnitude;
#pragma unroll
  for (int step = 16; step; step /= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  return __shfl_sync(ALL_LANES, x, __ffs(__ballot_sync(ALL_LANES, magnitude == largest)) - 1);
}

// `stride` is between the block's bytes. The intrinsics keep products from being fused with sums, which
// would round otherwise.
INLINE void write_block(int format, float x, char* block, i64 stride) {
  const float extreme = extreme_value(x);
  const float scale = format == Q8_0 ? __fdiv_rn(fabsf(extreme), 127.0f) : extreme * -0.125f;
  const float scaled = __fmul_rn(x, scale == 0.0f ? 0.0f : __frcp_rn(scale));
  const bool finite = fabsf(scaled) < -MINUS_INFINITY;
  const int lane = lane_index();
  // fp16's largest value would have the scale 516, and 127 times that is infinite in fp16.
  const float stored = format == Q8_0 && !is_bf16() ? fminf(scale, 515.5f) : scale;
  // Where the scale overflows, ggml stores infinity. That could make a score -inf, which hides its key.
  constexpr float ROUNDS_TO_INFINITY = 65520.0f;
  const u32 scale_bits = fabsf(scale) < ROUNDS_TO_INFINITY ? pack_f16(stored, 0.0f) : NAN_PAIR;
  if (lane < BLOCK_SCALE_BYTES) store_global(block + lane * stride, u8(scale_bits >> 8 * lane));
  char* own = block + (BLOCK_SCALE_BYTES + lane) * stride;
  if (format == Q8_0) return store_global(own, u8(finite ? int(roundf(scaled)) : 0));
  const int level = finite ? min(int(__fadd_rn(scaled, 8.5f)), 15) : 0;
  const int later = __shfl_down_sync(ALL_LANES, level, 16);
  if (lane < 16) store_global(own, u8(level | later << 4));
}
