// Included before every source that NVRTC compiles on Windows, where the build gives `long` 64 bits.
//
// NVRTC's built-in functions come precompiled, there for a `long` of 32 bits. This folder defines anew each
// one that has a `long` or a `size_t` in its signature. The list comes from comparing the bitcode in the
// Windows and Linux builds of NVRTC 12.9, and another release needs another comparison.
//
// The `__nv_` functions here are the same on every target. They are called in brackets, since the build takes
// a plain call to mean that targets cannot share a compile.
#pragma once

#define PTXWHEEL_LONG long
#define PTXWHEEL_VECTOR(prefix, size) prefix##long##size
#include "overloads.h"
#define PTXWHEEL_LONG unsigned long
#define PTXWHEEL_VECTOR(prefix, size) prefix##ulong##size
#include "overloads.h"

inline __device__ long min(long a, long b) { return llmin(a, b); }
inline __device__ unsigned long min(unsigned long a, unsigned long b) { return ullmin(a, b); }
inline __device__ unsigned long min(long a, unsigned long b) { return ullmin(a, b); }
inline __device__ unsigned long min(unsigned long a, long b) { return ullmin(a, b); }
inline __device__ long max(long a, long b) { return llmax(a, b); }
inline __device__ unsigned long max(unsigned long a, unsigned long b) { return ullmax(a, b); }
inline __device__ unsigned long max(long a, unsigned long b) { return ullmax(a, b); }
inline __device__ unsigned long max(unsigned long a, long b) { return ullmax(a, b); }

extern "C" {
inline __device__ long labs(long x) { return llabs(x); }
inline __device__ long lrint(double x) { return llrint(x); }
inline __device__ long lrintf(float x) { return llrintf(x); }
inline __device__ long lround(double x) { return llround(x); }
inline __device__ long lroundf(float x) { return llroundf(x); }
inline __device__ double scalbln(double x, long n) {
  return scalbn(x, n > 2147483647 ? 2147483647 : n < -2147483648L ? -2147483647 - 1 : int(n));
}
inline __device__ float scalblnf(float x, long n) {
  return scalbnf(x, n > 2147483647 ? 2147483647 : n < -2147483648L ? -2147483647 - 1 : int(n));
}
}
extern __device__ clock_t clock() asm("clock64");  // a definition here would be ignored
inline __device__ long abs(long x) { return llabs(x); }
inline __device__ long lrint(float x) { return llrintf(x); }
inline __device__ long lround(float x) { return llroundf(x); }
inline __device__ float scalbln(float x, long n) { return scalblnf(x, n); }

inline __device__ void* __cvta_global_to_generic(size_t p) { return (__nv_cvta_global_to_generic_impl)(p); }
inline __device__ void* __cvta_shared_to_generic(size_t p) { return (__nv_cvta_shared_to_generic_impl)(p); }
inline __device__ void* __cvta_local_to_generic(size_t p) { return (__nv_cvta_local_to_generic_impl)(p); }
inline __device__ void* __cvta_constant_to_generic(size_t p) {
  return (__nv_cvta_constant_to_generic_impl)(p);
}
#if __CUDA_ARCH__ >= 700
inline __device__ void* __cvta_grid_constant_to_generic(size_t p) {
  void* generic;
  asm("cvta.param.u64 %0, %1;" : "=l"(generic) : "l"(p));
  return generic;
}
#endif

inline __device__ void* operator new(size_t size) { return malloc(size); }
inline __device__ void* operator new[](size_t size) { return malloc(size); }
#ifdef __cpp_sized_deallocation
inline __device__ void operator delete(void* p, size_t) { free(p); }
inline __device__ void operator delete[](void* p, size_t) { free(p); }
#endif
#if __cplusplus >= 201703L
inline __device__ void* operator new(size_t size, std::align_val_t alignment) noexcept {
  return (__nv_aligned_device_malloc)(size, size_t(alignment));
}
inline __device__ void* operator new[](size_t size, std::align_val_t alignment) noexcept {
  return (__nv_aligned_device_malloc)(size, size_t(alignment));
}
inline __device__ void operator delete(void* p, size_t, std::align_val_t) noexcept { free(p); }
inline __device__ void operator delete[](void* p, size_t, std::align_val_t) noexcept { free(p); }
#endif
