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

// An integer argument means double. The % picks out the integers.
#define PTXWHEEL_UNARY(name)                                \
  template <class Integer, class = decltype(Integer() % 2)> \
  inline __device__ auto name(Integer x) -> decltype(name(0.0)) { return name(double(x)); }
PTXWHEEL_UNARY(acos) PTXWHEEL_UNARY(acosh) PTXWHEEL_UNARY(asin) PTXWHEEL_UNARY(asinh) PTXWHEEL_UNARY(atan)
PTXWHEEL_UNARY(atanh) PTXWHEEL_UNARY(cbrt) PTXWHEEL_UNARY(ceil) PTXWHEEL_UNARY(cos) PTXWHEEL_UNARY(cosh)
PTXWHEEL_UNARY(erf) PTXWHEEL_UNARY(erfc) PTXWHEEL_UNARY(exp) PTXWHEEL_UNARY(exp2) PTXWHEEL_UNARY(expm1)
PTXWHEEL_UNARY(fabs) PTXWHEEL_UNARY(floor) PTXWHEEL_UNARY(ilogb) PTXWHEEL_UNARY(isfinite)
PTXWHEEL_UNARY(isinf) PTXWHEEL_UNARY(isnan) PTXWHEEL_UNARY(lgamma) PTXWHEEL_UNARY(llrint)
PTXWHEEL_UNARY(llround) PTXWHEEL_UNARY(log) PTXWHEEL_UNARY(log10) PTXWHEEL_UNARY(log1p) PTXWHEEL_UNARY(log2)
PTXWHEEL_UNARY(logb) PTXWHEEL_UNARY(lrint) PTXWHEEL_UNARY(lround) PTXWHEEL_UNARY(nearbyint)
PTXWHEEL_UNARY(rint) PTXWHEEL_UNARY(round) PTXWHEEL_UNARY(signbit) PTXWHEEL_UNARY(sin) PTXWHEEL_UNARY(sinh)
PTXWHEEL_UNARY(sqrt) PTXWHEEL_UNARY(tan) PTXWHEEL_UNARY(tanh) PTXWHEEL_UNARY(tgamma) PTXWHEEL_UNARY(trunc)
#undef PTXWHEEL_UNARY

// NVRTC has pow(float, int) and pow(double, int) built in. They multiply in the type of the base, and overflow
// where nvcc's pow(double, double) does not. Nothing can replace them, so a call of one is made ambiguous, and
// the build compiles such a source again with a `pow` of another name.
#ifdef PTXWHEEL_OWN_POW
inline __device__ float PTXWHEEL_OWN_POW(float a, float b) { return pow(a, b); }
inline __device__ double PTXWHEEL_OWN_POW(double a, double b) { return pow(a, b); }
#define pow PTXWHEEL_OWN_POW
#else
__device__ double pow(const float&, const int&);
__device__ double pow(const double&, const int&);
#endif

// Arguments of mixed types mean double. The host's templates pass over an enumerator, and a float among the
// others then chooses the function for floats. For a class such as __half, `ptxwheel_real` names no type.
template <bool are_numbers, bool are_floats> struct ptxwheel_choose_real {};
template <> struct ptxwheel_choose_real<true, false> { typedef double type; };
template <> struct ptxwheel_choose_real<true, true> { typedef float type; };
template <class... Types> struct ptxwheel_mix {
  static const bool numbers = true, has_enum = false, has_float = false, has_double = false;
};
template <class First, class... Rest> struct ptxwheel_mix<First, Rest...> : ptxwheel_mix<Rest...> {
  static const bool numbers = !__is_class(First) && !__is_union(First) && ptxwheel_mix<Rest...>::numbers;
  static const bool has_enum = __is_enum(First) || ptxwheel_mix<Rest...>::has_enum;
};
template <class... Rest> struct ptxwheel_mix<float, Rest...> : ptxwheel_mix<Rest...> {
  static const bool has_float = true;
};
template <class... Rest> struct ptxwheel_mix<double, Rest...> : ptxwheel_mix<Rest...> {
  static const bool has_double = true;
};
template <class... Types>
using ptxwheel_real = typename ptxwheel_choose_real<
    ptxwheel_mix<Types...>::numbers,
    ptxwheel_mix<Types...>::has_enum && ptxwheel_mix<Types...>::has_float && !ptxwheel_mix<Types...>::has_double>::type;

#define PTXWHEEL_BINARY(name)                                          \
  template <class Left, class Right>                                   \
  inline __device__ ptxwheel_real<Left, Right> name(Left a, Right b) { \
    typedef ptxwheel_real<Left, Right> Real;                           \
    return name(Real(a), Real(b));                                     \
  }
PTXWHEEL_BINARY(atan2) PTXWHEEL_BINARY(copysign) PTXWHEEL_BINARY(fdim) PTXWHEEL_BINARY(fmax)
PTXWHEEL_BINARY(fmin) PTXWHEEL_BINARY(fmod) PTXWHEEL_BINARY(hypot) PTXWHEEL_BINARY(nextafter)
PTXWHEEL_BINARY(pow) PTXWHEEL_BINARY(remainder)
#undef PTXWHEEL_BINARY

template <class Left, class Right>
inline __device__ ptxwheel_real<Left, Right> remquo(Left a, Right b, int* quotient) {
  return remquo(ptxwheel_real<Left, Right>(a), ptxwheel_real<Left, Right>(b), quotient);
}

template <class Left, class Right, class Addend>
inline __device__ ptxwheel_real<Left, Right, Addend> fma(Left a, Right b, Addend c) {
  typedef ptxwheel_real<Left, Right, Addend> Real;
  return fma(Real(a), Real(b), Real(c));
}
