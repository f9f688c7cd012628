// Reading and writing the element types of tensors and masks.
#pragma once

#include <ptxwheel.cuh>

#include "older_gpus.cuh"

// Mirrored by Element in check/features.py.
enum Element { NO_ELEMENT, BOOLEAN, FLOAT16, BFLOAT16, FLOAT32, PREPARED, SPARSE };

// The tensor-core families are compiled per type; the others learn it when they are assembled.
INLINE bool is_bf16() {
#ifdef BF16
  return BF16;
#else
  return PTXWHEEL_CONSTANT(BFLOAT);
#endif
}

INLINE Element tensor_element() { return is_bf16() ? BFLOAT16 : FLOAT16; }
INLINE float bf16_to_float(u16 bits) { return __uint_as_float(u32(bits) << 16); }
INLINE float to_float(u16 bits) { return is_bf16() ? bf16_to_float(bits) : f16_to_float(bits); }
INLINE u32 pack(float low, float high) { return is_bf16() ? pack_bf16(low, high) : pack_f16(low, high); }

INLINE float load_float(const char* address, int element) {
  if (element == FLOAT32) return load_global<float>(address);
  const u16 bits = load_global<u16>(address);
  return element == BFLOAT16 ? bf16_to_float(bits) : f16_to_float(bits);
}

INLINE int load_index(const char* vector, i64 stride, int i) { return load_global<int>(vector + i * stride); }

// Eight 16-bit elements at any stride and alignment.
INLINE uint4 gather_chunk(const char* source, i64 stride) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = load_global<u16>(source + 2 * i * stride) |
               u32(load_global<u16>(source + (2 * i + 1) * stride)) << 16;
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

constexpr float F16_MAX = 65504.0f;
constexpr float LARGEST_BIAS = 1e30f;  // still finite once divided by the smallest scale

// What an element of a user's mask adds to a logit: -inf where it hides the key.
INLINE float load_mask_bias(const char* address, int element) {
  if (element == BOOLEAN) return load_global<u8>(address) ? 0.0f : MINUS_INFINITY;
  const float bias = load_float(address, element);
  if (element != FLOAT16 && bias > LARGEST_BIAS) return LARGEST_BIAS;
  return bias <= -F16_MAX ? MINUS_INFINITY : bias;
}

// A mask's class map has a byte for each square cell. The class of several cells is their OR.
constexpr int MASK_CELL = 64;
constexpr u32 ANY_VISIBLE = 1, ANY_BIAS = 2;
