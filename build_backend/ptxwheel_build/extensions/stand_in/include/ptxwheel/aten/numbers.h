// c10's reduced floats and complex numbers. Each operator has torch's result type, and so its rounding.
#pragma once

#include <ptxwheel/aten/macros.h>

#ifdef PTXWHEEL_TORCH_HEADERS
#include <torch/headeronly/core/ScalarType.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define PTXWHEEL_FOR_ARITHMETIC(X) X(+, +=) X(-, -=) X(*, *=) X(/, /=)

namespace ptxwheel::aten {
// Sums and products are computed in float. With an integer, the result is rounded to T again.
template <class T>
struct ReducedFloat {
  struct from_bits_t {};
  C10_HOST_DEVICE static constexpr from_bits_t from_bits() { return {}; }

#define PTXWHEEL_OPERATORS(op, assign)                                                              \
  friend C10_HOST_DEVICE T operator op(const T& a, const T& b) { return float(a) op float(b); }     \
  friend C10_HOST_DEVICE T& operator assign(T& a, const T& b) { return a = a op b; }                \
  friend C10_HOST_DEVICE float& operator assign(float& a, const T& b) { return a assign float(b); } \
  friend C10_HOST_DEVICE float operator op(T a, float b) { return float(a) op b; }                  \
  friend C10_HOST_DEVICE float operator op(float a, T b) { return a op float(b); }                  \
  friend C10_HOST_DEVICE double operator op(T a, double b) { return double(float(a)) op b; }        \
  friend C10_HOST_DEVICE double operator op(double a, T b) { return a op double(float(b)); }        \
  friend C10_HOST_DEVICE T operator op(T a, int b) { return a op T(float(b)); }                     \
  friend C10_HOST_DEVICE T operator op(int a, T b) { return T(float(a)) op b; }                     \
  friend C10_HOST_DEVICE T operator op(T a, int64_t b) { return a op T(float(b)); }                 \
  friend C10_HOST_DEVICE T operator op(int64_t a, T b) { return T(float(a)) op b; }
  PTXWHEEL_FOR_ARITHMETIC(PTXWHEEL_OPERATORS)
#undef PTXWHEEL_OPERATORS
  friend C10_HOST_DEVICE T operator-(const T& a) { return -float(a); }
  friend std::ostream& operator<<(std::ostream& out, const T& a) { return out << float(a); }
};

// The limits of a float with a sign bit, the given fields, and IEEE's infinities unless `finite`.
template <class T, int exponent, int mantissa, bool finite = false>
struct ReducedLimits {
  static constexpr bool is_specialized = true, is_signed = true, is_integer = false, is_exact = false;
  static constexpr bool is_bounded = true, has_infinity = !finite, has_quiet_NaN = true;
  static constexpr int radix = 2, digits = mantissa + 1;
  static constexpr int bias = (1 << (exponent - 1)) - 1, top = ((1 << exponent) - 1) << mantissa;
  static constexpr int largest = finite ? top + (1 << mantissa) - 2 : top - 1;

  static constexpr T of(int bits) { return T(bits, T::from_bits()); }
  static constexpr T min() { return of(1 << mantissa); }
  static constexpr T max() { return of(largest); }
  static constexpr T lowest() { return of(largest | 1 << (exponent + mantissa)); }
  static constexpr T epsilon() { return of((bias - mantissa) << mantissa); }
  static constexpr T denorm_min() { return of(1); }
  static constexpr T quiet_NaN() { return of(finite ? largest + 1 : top | 1 << (mantissa - 1)); }
  static constexpr T infinity() {
    static_assert(!finite, "this type has no infinity");
    return of(top);
  }
};
}  // namespace ptxwheel::aten

namespace c10 {

struct Half : ptxwheel::aten::ReducedFloat<Half> {
  unsigned short x;

  Half() = default;
  C10_HOST_DEVICE constexpr Half(unsigned short bits, from_bits_t) : x(bits) {}
  C10_HOST_DEVICE Half(float value) : x(__half_raw(__float2half(value)).x) {}
  C10_HOST_DEVICE operator float() const { return __half2float(__half_raw{x}); }
#ifdef __CUDACC__
  C10_HOST_DEVICE Half(const __half& value) : x(__half_raw(value).x) {}
  C10_HOST_DEVICE operator __half() const { return __half_raw{x}; }
#endif
};

struct BFloat16 : ptxwheel::aten::ReducedFloat<BFloat16> {
  unsigned short x;

  BFloat16() = default;
  C10_HOST_DEVICE constexpr BFloat16(unsigned short bits, from_bits_t) : x(bits) {}
  C10_HOST_DEVICE BFloat16(float value) : x(__nv_bfloat16_raw(__float2bfloat16(value)).x) {}
  C10_HOST_DEVICE operator float() const { return __bfloat162float(__nv_bfloat16_raw{x}); }
#ifdef __CUDACC__
  C10_HOST_DEVICE BFloat16(const __nv_bfloat16& value) : x(__nv_bfloat16_raw(value).x) {}
  C10_HOST_DEVICE explicit operator __nv_bfloat16() const { return __nv_bfloat16_raw{x}; }
#endif
};

#define PTXWHEEL_FLOAT8(Name, format, overflow)                                                         \
  struct Name : ptxwheel::aten::ReducedFloat<Name> {                                                    \
    uint8_t x;                                                                                          \
    Name() = default;                                                                                   \
    C10_HOST_DEVICE constexpr Name(uint8_t bits, from_bits_t) : x(bits) {}                              \
    C10_HOST_DEVICE Name(float value) : x(__nv_cvt_float_to_fp8(value, overflow, format)) {}            \
    C10_HOST_DEVICE operator float() const { return __half2float(__nv_cvt_fp8_to_halfraw(x, format)); } \
  };
PTXWHEEL_FLOAT8(Float8_e4m3fn, __NV_E4M3, __NV_SATFINITE)  // as in torch 2.13; 2.10 gave NaN
PTXWHEEL_FLOAT8(Float8_e5m2, __NV_E5M2, __NV_NOSAT)
#undef PTXWHEEL_FLOAT8

#ifdef __CUDACC__
__device__ inline Half __ldg(const Half* from) { return Half(::__ldg(&from->x), Half::from_bits()); }
__device__ inline BFloat16 __ldg(const BFloat16* from) {
  return BFloat16(::__ldg(&from->x), BFloat16::from_bits());
}
#endif

template <class T>
struct alignas(2 * sizeof(T)) complex {
  static_assert(std::is_floating_point_v<T>, "ptxwheel's stand-in for ATen lacks complex<Half>");
  using value_type = T;
  T real_ = 0, imag_ = 0;

  constexpr complex() = default;
  constexpr complex(const T& real, const T& imag = 0) : real_(real), imag_(imag) {}
  template <class U>
  explicit constexpr complex(const complex<U>& z) : real_(z.real_), imag_(z.imag_) {}
  template <class U>
  explicit constexpr complex(const std::complex<U>& z) : real_(z.real()), imag_(z.imag()) {}
  template <class U>
  explicit constexpr operator std::complex<U>() const {
    return {U(real_), U(imag_)};
  }
  constexpr T real() const { return real_; }
  constexpr T imag() const { return imag_; }
  constexpr void real(T value) { real_ = value; }
  constexpr void imag(T value) { imag_ = value; }

  friend constexpr complex operator+(complex a, complex b) { return {a.real_ + b.real_, a.imag_ + b.imag_}; }
  friend constexpr complex operator-(complex a, complex b) { return {a.real_ - b.real_, a.imag_ - b.imag_}; }
  friend constexpr complex operator*(complex a, complex b) {
    return {a.real_ * b.real_ - a.imag_ * b.imag_, a.real_ * b.imag_ + a.imag_ * b.real_};
  }
  // Smith's method, which does not square the divisor.
  friend constexpr complex operator/(complex a, complex b) {
    if (b == complex()) return {a.real_ / T(0), a.imag_ / T(0)};
    if ((b.real_ < 0 ? -b.real_ : b.real_) < (b.imag_ < 0 ? -b.imag_ : b.imag_)) {
      a = {a.imag_, -a.real_};
      b = {b.imag_, -b.real_};
    }
    T ratio = b.imag_ / b.real_, scale = T(1) / (b.real_ + b.imag_ * ratio);
    return {(a.real_ + a.imag_ * ratio) * scale, (a.imag_ - a.real_ * ratio) * scale};
  }
  // A real operand is not widened, since its zero times an infinity would be NaN.
  friend constexpr complex operator+(complex a, T b) { return {a.real_ + b, a.imag_}; }
  friend constexpr complex operator-(complex a, T b) { return {a.real_ - b, a.imag_}; }
  friend constexpr complex operator*(complex a, T b) { return {a.real_ * b, a.imag_ * b}; }
  friend constexpr complex operator/(complex a, T b) { return {a.real_ / b, a.imag_ / b}; }
  friend constexpr complex operator+(T a, complex b) { return b + a; }
  friend constexpr complex operator-(T a, complex b) { return -b + a; }
  friend constexpr complex operator*(T a, complex b) { return b * a; }
  friend constexpr complex operator-(complex a) { return {-a.real_, -a.imag_}; }
  friend constexpr bool operator==(complex a, complex b) { return a.real_ == b.real_ && a.imag_ == b.imag_; }
  friend constexpr bool operator!=(complex a, complex b) { return !(a == b); }
#define PTXWHEEL_OPERATORS(op, assign)                                         \
  constexpr complex& operator assign(complex b) { return *this = *this op b; } \
  constexpr complex& operator assign(T b) { return *this = *this op b; }
  PTXWHEEL_FOR_ARITHMETIC(PTXWHEEL_OPERATORS)
#undef PTXWHEEL_OPERATORS
  friend std::ostream& operator<<(std::ostream& out, complex z) { return out << std::complex<T>(z); }
};
}  // namespace c10

namespace std {
template <>
struct numeric_limits<c10::Half> : ptxwheel::aten::ReducedLimits<c10::Half, 5, 10> {};
template <>
struct numeric_limits<c10::BFloat16> : ptxwheel::aten::ReducedLimits<c10::BFloat16, 8, 7> {};
template <>
struct numeric_limits<c10::Float8_e4m3fn> : ptxwheel::aten::ReducedLimits<c10::Float8_e4m3fn, 4, 3, true> {};
template <>
struct numeric_limits<c10::Float8_e5m2> : ptxwheel::aten::ReducedLimits<c10::Float8_e5m2, 5, 2> {};
}  // namespace std
#endif

namespace c10 {
template <class T>
struct scalar_value_type {
  using type = T;
};
template <class T>
struct scalar_value_type<complex<T>> {
  using type = T;
};
template <class T>
struct is_complex : std::bool_constant<!std::is_same_v<T, typename scalar_value_type<T>::type>> {};
template <class T>
struct is_complex<std::complex<T>> : std::true_type {};
}  // namespace c10

namespace std {
template <class T>
constexpr T real(const c10::complex<T>& z) {
  return z.real();
}
template <class T>
constexpr T imag(const c10::complex<T>& z) {
  return z.imag();
}
template <class T>
constexpr T norm(const c10::complex<T>& z) {
  return z.real() * z.real() + z.imag() * z.imag();
}
template <class T>
constexpr c10::complex<T> conj(const c10::complex<T>& z) {
  return {z.real(), -z.imag()};
}
}  // namespace std
