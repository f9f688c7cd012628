"""A bundle keeps the source's lines beside its PTX, which they do not change."""

import pytest

from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.source_lines import SourceLines
from ptxwheel.ptx.symbols import variable_name
from ptxwheel.targets import Target
from tests.support.samples import LINKED, NVCC, SEVERAL_FILES, needs_nvcc

FILES = {
    "kernels/k/cuda_utils.cuh": """\
        #include <cuda_fp16.h>
        __device__ inline void add_to(__half* sum, __half x) {
          atomicAdd(sum, x);
        }
        __device__ inline void add_one(__half* sum) { add_to(sum, __float2half(1)); }
    """,
    "kernels/k/k.cu": """\
        #include "cuda_utils.cuh"
        __global__ void k(__half* sum, int* out) {
          add_one(sum);
          *out = 7;
        }
    """,
}


def sources_of(bundle, opcode, module="k"):
    """Of each line of PTX that has the opcode."""
    table = bundle.source_lines(Target(8, 0), bundle.info("8.0", module))
    lines = enumerate(bundle.ptx("8.0", module).split("\n"), 1)
    return [list(map(str, table.at(number))) for number, line in lines if opcode in line]


@pytest.mark.parametrize("toml", ["", pytest.param(NVCC, marks=needs_nvcc)], ids=["nvrtc", "nvcc"])
def test_the_table_has_the_authors_lines_and_the_ptx_has_none(sample, toml):
    bundle = sample.write(FILES | {"kernels/k/kernel.toml": toml}).bundle()
    assert sources_of(bundle, "atom.") == [["kernels/k/cuda_utils.cuh:3", "kernels/k/k.cu:3"]]
    assert sources_of(bundle, "st.global") == [["kernels/k/k.cu:4"]]
    assert bundle.info("8.0", "k").assembler_options == ()

    without = sample.write({"kernels/k/kernel.toml": toml + "source-lines = false"}).bundle()
    assert without.source_lines(Target(8, 0), without.info("8.0", "k")) is None
    assert bundle.ptx("8.0", "k") == without.ptx("8.0", "k")


def test_a_comment_moves_the_lines_and_keeps_the_digest(sample):
    before = sample.write(FILES).bundle()
    after = sample.write({"kernels/k/k.cu": "        // A comment.\n" + FILES["kernels/k/k.cu"]}).bundle()
    assert sources_of(after, "st.global") == [["kernels/k/k.cu:5"]]
    assert after.info("8.0", "k").digest == before.info("8.0", "k").digest


def test_linked_files_keep_their_own_lines(sample):
    bundle = sample.write(SEVERAL_FILES | {"kernels/k/kernel.toml": LINKED}).bundle()
    assert ["kernels/k/k.cu:9"] in sources_of(bundle, "st.global")
    assert ["kernels/k/helpers.cu:8"] in sources_of(bundle, "st.global")


def test_lineinfo_keeps_them_in_the_ptx(sample):
    bundle = sample.write(FILES | {"kernels/k/kernel.toml": 'options = "-lineinfo"'}).bundle()
    assert bundle.source_lines(Target(8, 0), bundle.info("8.0", "k")) is None
    assert ".loc" in bundle.ptx("8.0", "k")


@pytest.mark.parametrize(
    ("innermost", "middle", "named"),
    [
        ("/usr/local/cuda/include/sm_30_intrinsics.hpp", "src/cuda/ops.cuh", "src/cuda/ops.cuh:2"),
        ("cuda/std/__atomic/functions.h", "cub/block/block_scan.cuh", "k.cu:3"),
        (r"C:\\CUDA\\include\\cuda_bf16.hpp", r"C:\\J\303\266rg\\ops.h", "C:/Jörg/ops.h:2"),
        ("/usr/include/c++/12/bits/stl_algobase.h", "cuda/atomic", "k.cu:3"),
        ("site-packages/triton/language/standard.py", "ops.py", "ops.py:2"),
        ("csrc/cuda_compat.h", "cute/algorithm/copy.hpp", "csrc/cuda_compat.h:1"),
    ],
)
def test_the_innermost_line_of_the_author_is_named(innermost, middle, named):
    text = f""".entry k() {{
        .loc 3 3 0
        .loc 2 2 0, function_name f, inlined_at 3 3 0
        .loc 1 1 0, function_name g, inlined_at 2 2 0
        ret;
    }}
    .entry without_lines() {{ ret; }}
    .file 1 "{innermost}" .file 2 "{middle}" .file 3 "k.cu"
    """
    lines = SourceLines.decode(SourceLines.of(PtxModule(text)).encode())
    assert list(map(str, lines.at(5))) == list(dict.fromkeys([named, "k.cu:3"]))
    assert lines.at(1) == lines.at(7) == ()


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("table", "table"),
        ("_ZL5table$file1", "table"),
        ("_ZN3ops5tableE", "ops::table"),
        ("_ZN36_GLOBAL__N__0a1b2c3d_4_k_cu_0a1b2c3d5tableE", "table"),
        ("_ZZ7reverseE4tile", "tile"),
        ("_ZZ4fillILi1EEv6ParamsE5tile2_0", "tile2"),
        ("_ZZN3ops4fillILi16EE3runEvE3E1x", "E1x"),
    ],
)
def test_a_variable_has_the_name_that_its_source_gave_it(symbol, name):
    assert variable_name(symbol) == name
