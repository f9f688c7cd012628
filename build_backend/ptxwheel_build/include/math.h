// Stands in for <math.h>, which NVRTC lacks.
#pragma once

// The functions are built in.
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fc00000)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)

#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// nvcc gets the rest of this file from the host's headers, unasked.
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

// NVRTC's int64_t is long long, so that it would not mix with long or size_t.
#define PTXWHEEL_PAIR(name, A, B) \
  inline __device__ auto name(A a, B b) { return name(decltype(a + b)(a), decltype(a + b)(b)); }
#define PTXWHEEL_MIXED(A, B) \
  PTXWHEEL_PAIR(min, A, B) PTXWHEEL_PAIR(min, B, A) PTXWHEEL_PAIR(max, A, B) PTXWHEEL_PAIR(max, B, A)
PTXWHEEL_MIXED(long long, long) PTXWHEEL_MIXED(unsigned long long, long)
PTXWHEEL_MIXED(long long, ulong) PTXWHEEL_MIXED(unsigned long long, ulong)
#undef PTXWHEEL_MIXED
#undef PTXWHEEL_PAIR

// An integer argument means double. The % picks out the integers.
#define PTXWHEEL_OF_INTEGER(name)                           \
  template <class Integer, class = decltype(Integer() % 2)> \
  inline __device__ double name(Integer x) { return name(double(x)); }
PTXWHEEL_OF_INTEGER(sqrt) PTXWHEEL_OF_INTEGER(cbrt) PTXWHEEL_OF_INTEGER(exp) PTXWHEEL_OF_INTEGER(exp2)
PTXWHEEL_OF_INTEGER(log) PTXWHEEL_OF_INTEGER(log2) PTXWHEEL_OF_INTEGER(log10) PTXWHEEL_OF_INTEGER(log1p)
PTXWHEEL_OF_INTEGER(sin) PTXWHEEL_OF_INTEGER(cos) PTXWHEEL_OF_INTEGER(tan) PTXWHEEL_OF_INTEGER(tanh)
PTXWHEEL_OF_INTEGER(asin) PTXWHEEL_OF_INTEGER(acos) PTXWHEEL_OF_INTEGER(atan) PTXWHEEL_OF_INTEGER(fabs)
PTXWHEEL_OF_INTEGER(ceil) PTXWHEEL_OF_INTEGER(floor) PTXWHEEL_OF_INTEGER(round) PTXWHEEL_OF_INTEGER(trunc)
#undef PTXWHEEL_OF_INTEGER
