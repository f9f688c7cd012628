"""Sources that several tests build, under NVRTC and under nvcc, and the checks of what comes out."""

from importlib import metadata

import numpy as np
import pytest

from ptxwheel.errors import ArgumentError
from ptxwheel_build.compile import toolchain

NESTED = {
    "kernels/k/k.cu": '#include "a.cuh"\n#include <lib.h>\n'
    '#if __CUDA_ARCH__ < 800\n#include "old.h"\n#endif\n'
    "namespace { __device__ __noinline__ int get(int* p) { assert(p); return N + *p; } }\n"
    "static __global__ void k(int* p) { *p = get(p); }",
    "kernels/k/a.cuh": '#include "../common/t.inc"',
    "kernels/k/old.h": "",
    "kernels/k/kernel.toml": 'include = ["../../vendor", "../../unused"]\noptions = "-lineinfo"',
    "kernels/common/t.inc": "#define N 7",
    "vendor/lib.h": "#include <cuda_fp16.h>",
    "vendor/LICENSE.txt": "",
    "unused/a.h": "",
}


TYPES_OF = {
    "long": "int64_t() intptr_t() intmax_t() int_fast16_t() int_fast32_t() int_least64_t() std::int64_t() "
    "INT64_C(1) INT64_MIN INTPTR_MAX PTRDIFF_MIN LONG_MAX LONG_MIN lround(1) std::abs(1L)",
    "unsigned long": "uint64_t() uintptr_t() uint_fast32_t() size_t() UINT64_C(1) UINT64_MAX "
    "SIZE_MAX ULONG_MAX",
    "unsigned long long": "ULLONG_MAX",
    "unsigned": "UINT32_C(1) UINT32_MAX",
    "int": "INT8_C(1) UINT8_C(1) UINT16_MAX INT32_MIN",
    "signed char": "int8_t() int_fast8_t()",
    "bool": "std::isnan(1.f) std::isinf(1) std::isfinite(1.0) std::signbit(1.f)",
    "float": "std::fmax(1.f,1.f) std::pow(1.f,1.f) std::fma(1.f,1.f,1.f) INFINITY FLT_MAX "
    "pow(1.f,TWO) fmax(TWO,1.f) fma(1.f,1,TWO) std::fma(TWO,1.f,1.f)",
    "double": "std::fmax(1.f,1) fmin(1,1.f) std::pow(2,1.f) std::atan2(1,1) std::fma(1.f,1,1.f) std::erf(1) "
    "pow(1.f,1) std::pow(1.f,1) pow(1.0,1) remquo(1.f,1,nullptr) std::remquo(1.f,1.0,nullptr) "
    "fma(1.0,1,TWO)",
}


FACTS = (
    "".join(
        f"#include <{name}>\n"
        for name in ("cfloat", "cinttypes", "climits", "cmath", "math.h", "type_traits")
    )
    + "enum { TWO = 2 };\n"
    + "".join(
        f'static_assert(std::is_same_v<decltype({text}), {name}>, "{text}");\n'
        for name, texts in TYPES_OF.items()
        for text in texts.split()
    )
    + """
#if UINT64_C(1) << 40 != 1099511627776 || SIZE_MAX != UINT64_MAX || INT_FAST16_MAX != INT64_MAX
#error the macros must work in a condition
#endif
static_assert(PRId64[0] == 'l' && sizeof(PRIu32) == 2 && std::is_signed_v<int64_t>);
#define NDEBUG
#include <cassert>
static_assert((assert(undeclared), true));
"""
)


LAYOUTS = """
#include <complex>
#include <cuda.h>
#include <cuda/std/complex>
#include <limits>
#include <type_traits>
struct Scaled { float scale; std::complex<float> z; };
static_assert(sizeof(Scaled) == 12 && alignof(std::complex<double>) == 8);
static_assert(alignof(cuda::std::complex<float>) == 8 && alignof(CUtensorMap) == 128);
static_assert(std::is_integral_v<__int128> && std::numeric_limits<__int128>::max() >> 126 == 1);
"""


POWERS = """
#include <cmath>
#include <cuda/std/cmath>
#define KERNEL(name) PASTED(name)
#define PASTED(name) extern "C" __global__ void name##_of
namespace ops { struct pow {}; }
template <class Op> __global__ void apply(Op) {}
template __global__ void apply(ops::pow);
KERNEL(pow)(double* out, float x, double y, int m, int n) {
  out[0] = pow(x, m), out[1] = std::pow(x, m), out[2] = cuda::std::pow(x, m), out[3] = pow(y, n);
  out[4] = pow(x, float(m));
}
"""


def check_powers(bundle, on_cpu):
    out = np.zeros(5)
    on_cpu(bundle, "pow_of")(out, np.float32(1e5), np.float64(10), 10, -310, grid=1, block=1)
    np.testing.assert_allclose(out, [1e50, 1e50, 1e50, 1e-310, np.inf], rtol=1e-12)
    assert set(bundle.info("8.0", "k").functions) == {"pow_of", "apply<ops::pow>"}


SHARED = """
#pragma once
#include <cassert>
struct Step { int by; };
template <class T> __device__ __noinline__ T twice(T x) { return x + x; }
__device__ int advance(int x, Step step);
extern __device__ int offset;
extern __constant__ int table[2];
"""


SEVERAL_FILES = {
    "kernels/k/shared.cuh": SHARED,
    "kernels/k/k.cu": """
        #include "shared.cuh"
        static __device__ __noinline__ int own(int x) { return x + 1; }
        __device__ int* where = &offset;
        extern __shared__ int scratch[];
        extern "C" __global__ void k(int* p) {
          assert(p);
          scratch[0] = *p;
          *p = advance(own(twice(scratch[0])), {1000}) + *where + table[1];
        }
    """,
    "kernels/k/helpers.cu": """
        #include "shared.cuh"
        __device__ int offset = 20000;
        __constant__ int table[2] = {0, 300000};
        extern __shared__ int scratch[];
        static __device__ __noinline__ int own(int x) { return x + 100; }
        __device__ int advance(int x, Step step) { assert(x); return own(twice(x)) + step.by + scratch[0]; }
        __global__ void second(float* values) { *values = 1; }
    """,
}


LINKED = '[[module]]\nsource = ["k.cu", "helpers.cu"]\n'


def run_linked(on_cpu, bundle):
    value = np.array([2], np.int32)
    on_cpu(bundle, "k")(value, grid=1, block=1, shared=4)
    assert value[0] == 2 * (2 * 2 + 1) + 100 + 1000 + 2 + 20000 + 300000


KERNELS = r"""
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cstdint>
#define API extern "C" __global__ __launch_bounds__(2 > 1 ? 128 : 64)
typedef __nv_bfloat16 Element;
template <class A, class B> struct Pair { A a; B b; };
__device__ const char* braces = "}{ __global__ void decoy(int no) {";

namespace ops::inner {
API void plain(const Element* __restrict__ x, /* rows, */ int64_t n, void* raw, float4* wide,
               Pair<int, float>* pairs, uint8_t bytes[], float** table, unsigned) {}
}
extern "C" {
__global__ void in_block(const __grid_constant__ Pair<int, int> pair, const char* text, bool* flags);
}
__global__ void in_block(const __grid_constant__ Pair<int, int> pair, const char* text, bool* flags) {}
template <class T, int N>
__global__ void fill(T* out, const T value, int (*pick)(int, int), int n = (1 < 2)) {}
template <class... Rest> __global__ void pack(int first, Rest... rest) {}
__global__ void twin(int* whole) {}
__global__ void twin(float* real) {}
extern "C" __global__ void none(void) {}
"""


INSTANCES = """
[[module]]
source = "k.cu"
defines = { WIDTH = 4 }
[module.instantiate]
fill_half = "fill<__half2, WIDTH>"
fill_fp8 = "fill<__nv_fp8_e4m3, 1>"
three = "pack<float*, char>"
"""


def check_types(info):
    def declared(name):
        function = info.function(name)
        return function.declaration(name), [parameter.element for parameter in function.source_parameters]

    assert declared("plain") == (
        "plain(const __nv_bfloat16* x, long n, void* raw, float4* wide, Pair<int, float>* pairs, "
        "unsigned char* bytes, float** table, unsigned int)",
        ["bfloat16", None, None, "float32", None, "uint8", None, None],
    )
    assert declared("in_block") == (
        "in_block(Pair<int, int> pair, const char* text, bool* flags)",
        [None, None, "bool"],
    )
    assert declared("fill_half") == (
        "fill<__half2, 4>(__half2* out, __half2 value, int (*)(int, int) pick, int n)",
        ["float16", None, None, None],
    )
    assert declared("fill_fp8")[1][0] == "float8_e4m3fn"
    assert declared("three")[0] == "pack<float*, char>(int first, float* rest[0], char rest[1])"
    assert [info.function(f"twin({t}*)").source_parameters[0].name for t in ("int", "float")] == [
        "whole",
        "real",
    ]
    assert declared("none") == ("none()", [])
    assert info.function("fill<half2, 4>") == info.function("fill_half")
    with pytest.raises(ArgumentError, match=r"several kernels.*fill_"):
        info.function("fill")


NVCC = 'compiler = "nvcc"\n'


def needs(*names):
    absent = [name for name in names if not any(metadata.distributions(name=name))]
    return pytest.mark.skipif(bool(absent), reason=f"needs {', '.join(absent)}")


needs_nvcc = needs(*(requirement.partition("==")[0] for requirement in toolchain.NVCC_REQUIREMENTS))
