// The AT_DISPATCH macros, and the wider types that kernels compute in.
#pragma once

#include <ptxwheel/aten/types.h>

namespace at {
template <class T>
struct OpMathType {
  using type = std::conditional_t<std::is_class_v<T> && !is_complex<T>::value, float, T>;
};
template <class T>
using opmath_type = typename OpMathType<T>::type;

template <class T, bool is_cuda>
struct AccumulateType {
  static_assert(is_cuda, "ptxwheel's stand-in for ATen lacks acc_type<T, false>");
  using type = std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int64_t, opmath_type<T>>;
};
#ifdef __CUDACC__
template <class T, bool is_cuda>
using acc_type =
    typename AccumulateType<std::conditional_t<std::is_same_v<T, __half>, Half, T>, is_cuda>::type;
#else
template <class T, bool is_cuda>
using acc_type = typename AccumulateType<T, is_cuda>::type;
#endif

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}
}  // namespace at

#define AT_PRIVATE_CASE_TYPE_USING_HINT(dtype, alias, ...)                   \
  case dtype: {                                                              \
    using alias [[maybe_unused]] = ::c10::impl::ScalarTypeToCPPTypeT<dtype>; \
    return __VA_ARGS__();                                                    \
  }
#define AT_DISPATCH_CASE(dtype, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(dtype, scalar_t, __VA_ARGS__)
#define AT_DISPATCH_SWITCH(dtype, name, ...)                                                              \
  [&] {                                                                                                   \
    const ::c10::ScalarType dispatched_dtype = dtype;                                                     \
    switch (dispatched_dtype) {                                                                           \
      __VA_ARGS__                                                                                         \
      default:                                                                                            \
        ::ptxwheel::aten::failWith<::c10::NotImplementedError>("", '"', name, "\" not implemented for '", \
                                                               dispatched_dtype, "'");                    \
    }                                                                                                     \
  }()

// clang-format off
#define PTXWHEEL_CASES_2(a, b, ...) AT_DISPATCH_CASE(a, __VA_ARGS__) AT_DISPATCH_CASE(b, __VA_ARGS__)
#define PTXWHEEL_CASES_3(a, b, c, ...) PTXWHEEL_CASES_2(a, b, __VA_ARGS__) AT_DISPATCH_CASE(c, __VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_TYPES(...) PTXWHEEL_CASES_2(::c10::kDouble, ::c10::kFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_REDUCED_FLOATING_TYPES(...) \
  PTXWHEEL_CASES_2(::c10::kHalf, ::c10::kBFloat16, __VA_ARGS__)
#define AT_DISPATCH_CASE_COMPLEX_TYPES(...) \
  PTXWHEEL_CASES_2(::c10::kComplexDouble, ::c10::kComplexFloat, __VA_ARGS__)
#define AT_DISPATCH_CASE_INTEGRAL_TYPES(...) \
  PTXWHEEL_CASES_3(::c10::kByte, ::c10::kChar, ::c10::kShort, __VA_ARGS__) \
  PTXWHEEL_CASES_2(::c10::kInt, ::c10::kLong, __VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES(...) \
  AT_DISPATCH_CASE_INTEGRAL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_FLOATING_AND_COMPLEX_TYPES(...) \
  AT_DISPATCH_CASE_FLOATING_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)
#define AT_DISPATCH_CASE_ALL_TYPES_AND_COMPLEX(...) \
  AT_DISPATCH_CASE_ALL_TYPES(__VA_ARGS__) AT_DISPATCH_CASE_COMPLEX_TYPES(__VA_ARGS__)

// A family of dtypes, with up to three more.
#define PTXWHEEL_AND_0(family, dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##family(__VA_ARGS__))
#define PTXWHEEL_AND_1(family, a, dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) AT_DISPATCH_CASE(a, __VA_ARGS__))
#define PTXWHEEL_AND_2(family, a, b, dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, AT_DISPATCH_CASE_##family(__VA_ARGS__) PTXWHEEL_CASES_2(a, b, __VA_ARGS__))
#define PTXWHEEL_AND_3(family, a, b, c, dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, \
                     AT_DISPATCH_CASE_##family(__VA_ARGS__) PTXWHEEL_CASES_3(a, b, c, __VA_ARGS__))

#define AT_DISPATCH_FLOATING_TYPES(...) PTXWHEEL_AND_0(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND(...) PTXWHEEL_AND_1(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND2(...) PTXWHEEL_AND_2(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND3(...) PTXWHEEL_AND_3(FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_TYPES_AND_HALF(...) PTXWHEEL_AND_1(FLOATING_TYPES, ::c10::kHalf, __VA_ARGS__)
#define AT_DISPATCH_REDUCED_FLOATING_TYPES(...) PTXWHEEL_AND_0(REDUCED_FLOATING_TYPES, __VA_ARGS__)
#define AT_DISPATCH_COMPLEX_TYPES(...) PTXWHEEL_AND_0(COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES(...) PTXWHEEL_AND_0(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_INTEGRAL_TYPES_AND(...) PTXWHEEL_AND_1(INTEGRAL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES(...) PTXWHEEL_AND_0(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND(...) PTXWHEEL_AND_1(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND2(...) PTXWHEEL_AND_2(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND3(...) PTXWHEEL_AND_3(ALL_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES(...) PTXWHEEL_AND_0(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND1(...) \
  PTXWHEEL_AND_1(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_FLOATING_AND_COMPLEX_TYPES_AND2(...) \
  PTXWHEEL_AND_2(FLOATING_AND_COMPLEX_TYPES, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX(...) PTXWHEEL_AND_0(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND(...) PTXWHEEL_AND_1(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND2(...) PTXWHEEL_AND_2(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_ALL_TYPES_AND_COMPLEX_AND3(...) PTXWHEEL_AND_3(ALL_TYPES_AND_COMPLEX, __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(dtype, name, ...) \
  AT_DISPATCH_SWITCH(dtype, name, AT_PRIVATE_CASE_TYPE_USING_HINT(::c10::kInt, index_t, __VA_ARGS__) \
                                  AT_PRIVATE_CASE_TYPE_USING_HINT(::c10::kLong, index_t, __VA_ARGS__))
// clang-format on
