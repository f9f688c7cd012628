"""`compiler = "nvcc"` and `headers`. Tests that need a large download skip where it is not installed."""

import contextlib
import importlib
import re
import shutil
import tomllib

import numpy as np
import pytest

import ptxwheel_build
from ptxwheel_build.compile import libraries, toolchain
from ptxwheel_build.compile.nvcc import Nvcc
from ptxwheel_build.compile.nvrtc import Nvrtc
from tests.support.projects import CHECKOUT, Sample, assert_mentions, stored, storing
from tests.support.samples import (
    FACTS,
    INSTANCES,
    KERNELS,
    LAYOUTS,
    LINKED,
    NVCC,
    POWERS,
    SEVERAL_FILES,
    check_powers,
    check_types,
    needs,
    needs_nvcc,
    run_linked,
)

WITH_HOST_CODE = """
#include <ptxwheel.cuh>
#include <vector>
#include "n.h"
PTXWHEEL_EXPORT(width, sizeof(PAIR));
namespace { __device__ int calls; }
template <int N>
static __global__ void fill(int* out) { assert(out); ++calls; *out = N + PTXWHEEL_CONSTANT(MORE); }
namespace { __global__ void hidden(cuda::std::span<int> values) { values[1] = 1; } }
static void launch(std::vector<int>& values) { fill<FIRST><<<1, 1>>>(values.data()); hidden<<<1, 1>>>({}); }
void (*entry)(std::vector<int>&) = launch;
"""


def with_host_code(sample):
    toml = NVCC + 'constants.MORE = 0\ndefines.PAIR = "cuda::std::pair<int, int>"\noptions = "-lineinfo"'
    header = "#define CCCL_ENABLE_ASSERTIONS\n#include <cassert>\n#include <cuda/std/span>\n#define FIRST 7"
    return sample.kernel(WITH_HOST_CODE, toml).write({"kernels/k/n.h": header})


def test_nvcc_is_asked_for_only_when_a_module_of_the_build_uses_it(sample):
    sample.kernel(
        toml=f'[[module]]\nname = "k"\n[[module]]\nname = "new"\nsource = "k.cu"\n{NVCC}targets = "9.0"'
    )
    extra = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"][
        "nvcc"
    ]
    with contextlib.chdir(sample.root):
        assert ptxwheel_build.get_requires_for_build_wheel() == []
        assert ptxwheel_build.get_requires_for_build_editable({"archs": "9.0"}) == [
            r for r in extra if "nvidia" in r
        ]
        assert ptxwheel_build.get_requires_for_build_sdist({"archs": "9.0"}) == []
    assert list(sample.bundle().modules("8.0")) == ["k"]


def test_missing_nvcc_wheels_are_named(sample, monkeypatch):
    monkeypatch.setattr(toolchain, "_NVCC_WHEELS", {"nvidia-absent==1": ""})
    toolchain.find_nvcc_toolchain.cache_clear()
    assert_mentions(sample.kernel(toml=NVCC).error(), "nvidia-absent is not installed", "ptxwheel[nvcc]")


@needs_nvcc
def test_a_missing_host_compiler_is_named(sample, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("NVCC_CCBIN", raising=False)
    assert_mentions(sample.kernel(toml=NVCC).error(), "needs a host C++ compiler", "g++", "NVCC_CCBIN")


@needs_nvcc
def test_a_file_with_host_code_builds_the_same_anywhere(sample, tmp_path, monkeypatch, capsys):
    bundle = with_host_code(sample).bundle(archs="7.0 8.0")
    assert_mentions(capsys.readouterr().err, "k/k: not shipped for 7.0, because nvcc 13", "only for 7.5, 8.0")
    info, ptx = bundle.info("8.0", "k"), bundle.ptx("8.0", "k")
    assert (set(info.functions), info.exports, info.ptx_version) == (
        {"fill<7>", "hidden"},
        {"width": 8},
        (7, 0),
    )
    assert info.function("fill").declaration("fill") == "fill(int* out)"
    strings = [bytes(map(int, text.split(", "))) for text in re.findall(r"\$str.* = \{(.*)\}", ptx)]
    files = [text for text in strings + re.findall(rb'\.file.*"(.*)"', ptx.encode()) if b"/" in text]
    assert files and not [name for name in files if name.startswith(b"/") and not name.startswith(b"/usr/")]

    with monkeypatch.context() as patch:
        patch.delattr(Nvcc, "_run")
        assert sample.bundle().ptx("8.0", "k") == ptx
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-DNDEBUG")
    assert with_host_code(Sample(tmp_path / "ailleurs é")).bundle().ptx("8.0", "k") == ptx


@needs_nvcc
def test_a_changed_header_of_the_host_is_noticed(sample, tmp_path):
    sample.kernel(f'#define H "{tmp_path / "n.h"}"\n#include H\n' + storing("N"), NVCC)
    for value in (1, 2):
        (tmp_path / "n.h").write_text(f"#define N {value}")
        assert stored(sample.bundle()) == value


@needs_nvcc
def test_defines_reach_nvcc_as_written_and_nvrtc_is_not_needed(sample, monkeypatch):
    monkeypatch.delattr(Nvrtc, "__init__")
    toml = NVCC + """defines = { TEXT = '"a, b; <c> d"', WIDE = "unsigned short", OTHER = "'x'" }"""
    assert stored(sample.kernel(storing("sizeof(TEXT) * sizeof(WIDE) + OTHER"), toml).bundle()) == 24 + ord(
        "x"
    )
    assert_mentions(sample.kernel(toml=NVCC + "defines.A = '$HOME'").error(), "-DA=$HOME", "in a header")


@needs_nvcc
def test_types_and_instances_are_as_under_nvrtc(sample):
    check_types(sample.kernel(KERNELS, NVCC + INSTANCES).bundle().info("8.0", "k"))


@needs_nvcc
def test_nvcc_has_the_types_and_values_that_the_stand_ins_must_have(sample, on_cpu):
    check_powers(sample.kernel(FACTS + LAYOUTS + POWERS, NVCC).bundle(), on_cpu)


@needs_nvcc
def test_several_files_are_linked(sample, on_cpu):
    run_linked(on_cpu, sample.write(SEVERAL_FILES | {"kernels/k/kernel.toml": NVCC + LINKED}).bundle())


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("\n" + storing("oops"), ['\nkernels/k/k.cu(2): error: identifier "oops"']),
        ("__global__ void k() { k<<<1, 1>>>(); }", ["cannot launch another kernel"]),
        ("#include <GL/absent.h>", ["Install the system package"]),
        ("#include <cudnn.h>", ["cudnn.h", 'headers = ["nvidia-cudnn-cu13"]']),
    ],
)
def test_nvccs_errors(sample, source, parts):
    assert_mentions(sample.kernel(source, NVCC).error(archs="9.0"), *parts)


@needs_nvcc
def test_thrust(sample, on_cpu):
    source = """
        #include <thrust/execution_policy.h>
        #include <thrust/reduce.h>
        __global__ void total(int* p, int count) { *p = thrust::reduce(thrust::seq, p, p + count); }
    """
    values = np.arange(5, dtype=np.int32)
    on_cpu(sample.kernel(source, NVCC).bundle(), "total")(values, 5, grid=1, block=1)
    assert values[0] == 10


@needs("nvidia-cutlass", "nvidia-curand-cu12")
def test_cute_and_curand_under_nvrtc(sample, on_cpu):
    source = """
        #include <curand_kernel.h>
        #include <cute/tensor.hpp>
        __global__ void transpose(const float* in, float* out) {
          using namespace cute;
          copy(make_tensor(in, Shape<_2, _3>{}, LayoutRight{}), make_tensor(out, Shape<_2, _3>{}));
        }
        __global__ void draw(unsigned* out) {
          curandStatePhilox4_32_10_t state;
          curand_init(0, 0, 0, &state);
          *out = curand(&state);
        }
    """
    bundle = sample.kernel(source, 'headers = ["nvidia-cutlass", "nvidia-curand-cu12"]').bundle()
    out, drawn = np.zeros(6, np.float32), np.zeros(1, np.uint32)
    on_cpu(bundle, "transpose")(np.arange(6, dtype=np.float32), out, grid=1, block=1)
    on_cpu(bundle, "draw")(drawn, grid=1, block=1)
    # Philox-4x32-10's first word for a key and a counter of zero.
    assert (out.tolist(), drawn[0]) == ([0, 3, 1, 4, 2, 5], 0x6627E8D5)


def install_headers(site, version, files):
    shutil.rmtree(site, ignore_errors=True)
    record = "".join(f"{name},,\n" for name in files)
    about = {"METADATA": f"Name: tiny-headers\nVersion: {version}\n", "RECORD": record}
    for name, text in (
        files | {f"tiny_headers-{version}.dist-info/{n}": t for n, t in about.items()}
    ).items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    libraries.find_library.cache_clear()
    importlib.invalidate_caches()


def test_a_distributions_headers_are_found_and_tracked(sample, tmp_path, monkeypatch):
    sample.kernel("#include <tiny/n.h>\n" + storing("number()"), 'headers = "tiny-headers"')
    assert_mentions(sample.error(), 'Add "tiny-headers" to [build-system] requires')
    for value in (1, 2):
        site = tmp_path / f"site{value}"
        install_headers(site, value, {"tiny/include/tiny/n.h": f"inline int number() {{ return {value}; }}"})
        monkeypatch.syspath_prepend(site)
        assert stored(sample.bundle()) == value
    install_headers(site, 3, {"tiny/n.py": ""})
    assert_mentions(sample.error(), "has no headers in a folder named `include`")


def test_torchs_cuda_headers_do_without_the_file_that_its_cpu_build_lacks(sample, tmp_path, monkeypatch):
    macros = (
        "#ifndef C10_CUDA_NO_CMAKE_CONFIGURE_FILE\n#include <c10/cuda/impl/cuda_cmake_macros.h>\n#endif\n"
    )
    install_headers(tmp_path / "site", 1, {"torch/include/c10/cuda/CUDAMacros.h": macros})
    monkeypatch.syspath_prepend(tmp_path / "site")
    sample.kernel("#include <c10/cuda/CUDAMacros.h>\n" + storing(7), 'headers = "tiny-headers"')
    assert stored(sample.bundle()) == 7


@needs_nvcc
def test_a_file_with_no_external_name_builds_the_same_twice(sample, tmp_path):
    """nvcc then has no name to make the file's internal symbols from, and may use a random number."""
    sample.kernel("namespace { __global__ void hidden(int* p) { *p = 1; } }", NVCC)
    first, second = (sample.bundle(**{"build-cache": str(tmp_path / name)}) for name in "ab")
    assert first.ptx("8.0", "k") == second.ptx("8.0", "k")
    assert list(first.info("8.0", "k").functions) == ["hidden"]
