// The parts of the CUDA language that the kernels use.
#pragma once

#include "machine.hpp"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

// One type for both sides, so that a mix of signed and unsigned does not compile.
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float fmaxf(float a, float b) { return a < b || a != a ? b : a; }
inline float fmaf(float a, float b, float c) { return float(double(a) * b + c); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __int_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  return __builtin_bit_cast(T, machine::shuffle(__builtin_bit_cast(unsigned, value), lane));
}

template <class T> T __shfl_xor_sync(unsigned lanes, T value, int flip) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ flip);
}

inline unsigned __ballot_sync(unsigned, bool vote) { return machine::ballot(vote); }
inline bool __any_sync(unsigned, bool vote) { return machine::ballot(vote); }
inline void __syncwarp() { machine::sync_warp(); }
inline void __syncthreads() { machine::barrier(0, blockDim.x, true); }

inline unsigned atomicAdd(unsigned* address, unsigned step) {
  machine::check_global(address, 4, true);
  return (*address += step) - step;
}
