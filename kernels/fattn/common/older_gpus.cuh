// Operations that are one instruction on newer GPUs, with their stand-ins for older ones.
#pragma once

#include "../ptx/mma.cuh"

INLINE float tanh_fast(float x) {
#if __CUDA_ARCH__ >= 750
  return tanh_approx(x);
#else
  // Near 0 the exponential form loses digits, and the cap would magnify that error.
  const float square = x * x;
  if (square < 0.01f) return x * (1.0f + square * (square * (2.0f / 15.0f) - 1.0f / 3.0f));
  return 1.0f - 2.0f * reciprocal_fast(exp2_fast(2.0f * LOG2_E * x) + 1.0f);
#endif
}

#if __CUDA_ARCH__ >= 800

constexpr bool HAS_ASYNC_COPY = true;

INLINE u32 pack_bf16(float low, float high) { return convert_to_bf16(low, high); }

// Copies 16 bytes, or writes zeros without reading. The bytes are there after copy_wait. TO and FROM are
// offsets in bytes.
template <int TO = 0, int FROM = 0> INLINE void copy_async(u32 destination, const void* source, bool read) {
  cp_async<TO, FROM>(destination, source, read);
}
INLINE void copy_commit() { cp_async_commit(); }
template <int PENDING> INLINE void copy_wait() { cp_async_wait<PENDING>(); }

// d (16x8) = or += a (16x16) * b (16x8)
template <bool BFLOAT> INLINE void mma(float* d, const u32* a, u32 b0, u32 b1, bool add = true) {
  if (add) mma_k16<BFLOAT, true>(d, a, b0, b1);
  else mma_k16<BFLOAT, false>(d, a, b0, b1);
}

#else

constexpr bool HAS_ASYNC_COPY = false;

INLINE u32 round_to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE u32 pack_bf16(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

template <int TO = 0, int FROM = 0> INLINE void copy_async(u32 destination, const void* source, bool read) {
  source = static_cast<const char*>(source) + FROM;
  store_shared(destination + TO, read ? load_global<uint4>(source) : uint4{});
}

INLINE void copy_commit() {}
template <int PENDING> INLINE void copy_wait() {}

template <bool BFLOAT> INLINE void mma(float* d, const u32* a, u32 b0, u32 b1, bool add = true) {
  static_assert(!BFLOAT, "tensor cores take bf16 from 8.0 on");
  if (!add) d[0] = d[1] = d[2] = d[3] = 0.0f;
  mma_k8(d, a[0], a[1], b0);
  mma_k8(d, a[2], a[3], b1);
}

#endif
