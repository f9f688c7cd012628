// Memory access, arithmetic and conversions.
//
// All inline PTX lives in this folder, with one wrapper for each instruction and no logic.
#pragma once

#include "../common/types.cuh"

#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

// Shared memory is named by 32-bit addresses, as the matrix and copy instructions take it.
extern __shared__ __align__(128) char dynamic_shared[];
INLINE u32 shared_base() { return u32(__cvta_generic_to_shared(dynamic_shared)); }

template <class T> INLINE T load_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}
template <class T> INLINE void store_shared(u32 address, const T& value) {
  *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Reads through the read-only cache, so it is not for memory that is written while the kernel runs.
template <class T> INLINE T load_global(const void* address) { return __ldg(static_cast<const T*>(address)); }
// Reads from the L2 cache, and so sees what another kernel has written since this one started.
template <class T> INLINE T load_fresh(const void* address) { return __ldcg(static_cast<const T*>(address)); }
template <class T> INLINE void store_global(void* address, T value) { *static_cast<T*>(address) = value; }

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From 7.5 on.
INLINE float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float f16_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE u32 pack_f16(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

// From 8.0 on.
INLINE u32 convert_to_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
