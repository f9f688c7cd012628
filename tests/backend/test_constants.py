"""JIT-time constants in compiled kernels, from the source to the result on the CPU device."""

import numpy as np
import pytest

from ptxwheel import Kernel
from ptxwheel.targets import Target
from tests.support.differential import run_beside_its_cut
from tests.support.projects import assert_mentions, stored, storing
from tests.support.samples import NVCC, needs, needs_nvcc

COMPILERS = ["", pytest.param(NVCC, marks=needs_nvcc)]

# The instruction has no space before its operands, which is how CuTe spells it.
ACCUMULATING = r"""
#include <ptxwheel.cuh>
extern "C" __global__ void k(int* out, int steps, unsigned bytes) {
  int d[2] = {};
  _Pragma("unroll 1") for (int i = 0; i < steps; ++i)
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32" "{%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(d[0]), "+r"(d[1]) : "r"(bytes), "r"(bytes));
  if (d[0] > 0) atomicMax(out, d[0]);
  if (PTXWHEEL_CONSTANT(ON)) out[1] = 1;
}
"""

THROUGH_CUTE = """
#include <cute/arch/mma_sm75.hpp>
#include <cute/layout.hpp>
#include <cutlass/fast_math.h>
extern "C" __global__ void k(int* out, int steps, int rows, int mode) {
  uint32_t d0 = 0, d1 = 0;
  for (int i = 0; i < steps; ++i)
    cute::SM75_8x8x16_S32S8S8S32_TN::fma(d0, d1, 0x01010101, 0x01010101, d0, d1);
  auto layout = cute::make_layout(cute::make_shape(rows, cute::Int<8>{}), cute::LayoutRight{});
  for (int i = threadIdx.x; i < cute::size(layout); i += 32) {
    if (mode == 1 && int(d0) > 0) atomicMax(out + layout(i), d0 + cutlass::ceil_div(i, rows));
    if (mode > 1) atomicAdd(out + layout(i), cutlass::gcd(i + 1, mode) + d1);
  }
}
"""

OVER_CUB = """
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
extern "C" __global__ void k(int* data, int count, int bits, int mode) {
  using Sort = cub::BlockRadixSort<int, 32, 2>;
  using Scan = cub::BlockScan<int, 32>;
  __shared__ union { Sort::TempStorage sort; Scan::TempStorage scan; } room;
  int items[2];
  for (int i = 0; i < 2; ++i) items[i] = 2 * threadIdx.x + i < count ? data[2 * threadIdx.x + i] : 0;
  if (mode & 1) Sort(room.sort).Sort(items, 0, bits);
  __syncthreads();
  if (mode & 2) Scan(room.scan).InclusiveSum(items, items);
  for (int i = 0; i < 2; ++i) data[2 * threadIdx.x + i] = items[i];
}
"""


def on_cpu_device(bundle):
    return Kernel(bundle, Target(8, 0), "cpu")


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_result_of_inline_assembly_is_not_taken_for_its_initial_value(sample, compiler):
    kernel = on_cpu_device(sample.kernel(ACCUMULATING, compiler + "constants.ON = false").bundle())
    for on in (0, 1):
        out = np.zeros(2, np.int32)
        kernel.module("k", ON=on).function("k")(out, 2, 0x01010101, grid=1, block=32)
        assert out.tolist() == [32, on]


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("source", "toml", "cases"),
    [
        pytest.param(OVER_CUB, "", [(50, 8, mode) for mode in range(4)], id="cub"),
        pytest.param(
            THROUGH_CUTE,
            'headers = ["nvidia-cutlass"]',
            [(steps, 5, mode) for steps in (0, 2, 5) for mode in (0, 1, 6)],
            marks=needs("nvidia-cutlass"),
            id="cutlass",
        ),
    ],
)
def test_library_code_runs_the_same_after_the_cut(sample, compiler, source, toml, cases):
    ptx = sample.kernel(source, compiler + toml).bundle().ptx("8.0", "k")
    for numbers in cases:
        data = np.random.default_rng(0).integers(0, 20, 64, np.int32)
        assert run_beside_its_cut(ptx, "k", (data, *numbers), grid=1, block=32) > 0


@pytest.mark.parametrize(
    ("toml", "first", "second"),
    [
        ('[[module]]\nsource = "k.cu"\nname = "k{N}"\nvariants.N = [1, 2]', ("k1", {}), ("k2", {})),
        ("constants.UNUSED = 0", ("k", {}), ("k", {"UNUSED": 1})),
    ],
)
def test_modules_with_the_same_code_have_their_own_variables(sample, toml, first, second):
    source = '__constant__ float w; extern "C" __global__ void k(float* out) { *out = w; }'
    bundle, out = sample.kernel(source, toml).bundle(), np.zeros(1, np.float32)
    for value, (name, constants) in enumerate((first, second), 1):
        on_cpu_device(bundle).module(name, **constants).write("w", np.float32(value))
    on_cpu_device(bundle).module(first[0]).function("k")(out, grid=1, block=1)
    assert out[0] == 1


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    "lead",
    [
        "#if BIAS",
        "#ifdef BIAS",
        "#define BIASED (BIAS > 0)\n#if __CUDA_ARCH__ < 900\n#elif BIASED",
        "#ifndef BIAS\n#define BIAS 0\n#endif\n#if BIAS",
    ],
)
def test_the_preprocessor_may_not_test_a_constant(sample, compiler, lead):
    sample.kernel(f"{lead}\nstruct Bias;\n#endif\n{storing(1)}", compiler + "constants.BIAS = true")
    assert_mentions(sample.error(archs="8.0 9.0"), "tests BIAS", "PTXWHEEL_CONSTANT(BIAS)", "`defines`")


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(
    ("lead", "value"),
    [
        ("#define N PTXWHEEL_CONSTANT(N)", "N"),
        ("#ifndef N\n#define N PTXWHEEL_CONSTANT(N)\n#endif", "N"),
        (
            "#define READ(x) PTXWHEEL_CONSTANT(x)\n#define GET READ(N) // #if N",
            "[](int N) { return N; }(GET)",
        ),
    ],
)
def test_a_macro_may_read_a_constant(sample, compiler, lead, value):
    source = f"#include <ptxwheel.cuh>\n{lead}\n{storing(value)}"
    bundle = sample.kernel(source, compiler + "constants.N = 3").bundle()
    assert stored(bundle, N=5) == 5
