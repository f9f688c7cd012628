// torch's version, its portability macros, and the standard headers that sources expect it to bring.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <iostream>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <variant>
#include <vector>

// The oldest torch that the library runs with. torch's own headers give the version that they came from.
#ifdef PTXWHEEL_TORCH_HEADERS
#include <torch/headeronly/macros/Macros.h>
#include <torch/headeronly/version.h>
#else
#define TORCH_VERSION_MAJOR 2
#define TORCH_VERSION_MINOR 10
#define TORCH_VERSION_PATCH 0
#define TORCH_VERSION "2.10.0"

#ifdef __CUDACC__
#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_HOST __host__
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#else
#define C10_HOST_DEVICE
#define C10_DEVICE
#define C10_HOST
#endif
#define C10_WARP_SIZE 32
#define C10_LIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 1))
#define C10_UNLIKELY(condition) (__builtin_expect(static_cast<bool>(condition), 0))
#define C10_ALWAYS_INLINE __attribute__((always_inline)) inline
#define C10_UNUSED [[maybe_unused]]
#define C10_RESTRICT __restrict
#define C10_CONCATENATE_IMPL(a, b) a##b
#define C10_CONCATENATE(a, b) C10_CONCATENATE_IMPL(a, b)
#define C10_STRINGIZE_IMPL(x) #x
#define C10_STRINGIZE(x) C10_STRINGIZE_IMPL(x)
#define C10_EXPORT __attribute__((visibility("default")))
#define TORCH_API

// Unlike assert, this one stays under NDEBUG, where the C library does not declare its function.
extern "C" C10_HOST_DEVICE void __assert_fail(const char*, const char*, unsigned, const char*) noexcept;
#define CUDA_KERNEL_ASSERT(condition)                        \
  if (!(condition)) {                                        \
    __assert_fail(#condition, __FILE__, __LINE__, __func__); \
  }

namespace c10 {}
namespace at {
using namespace c10;
}
#endif

namespace c10 {
using std::make_optional;
using std::nullopt;
using std::nullopt_t;
using std::optional;
using std::string_view;
namespace cuda {}
}  // namespace c10

namespace at::cuda {
using namespace c10::cuda;
}

namespace torch {
using namespace at;
}

namespace ptxwheel::aten {
template <class...>
constexpr bool never = false;
}
