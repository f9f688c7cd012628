"""Ordinary CUDA compiles as written, and what does not says why."""

import re

import pytest

from ptxwheel import load_kernel
from ptxwheel.errors import ArgumentError, TargetError
from ptxwheel_build.compile.toolchain import OWN_HEADERS
from tests.support.projects import SAXPY, Sample, assert_mentions, stored, storing

NVCC = 'compiler = "nvcc"'
STAND_INS = "".join(f"#include <{path.name}>\n" for path in sorted(OWN_HEADERS.iterdir()) if path.is_file())
STANDARD_LIBRARY = """
struct Pair { int a; float b; };
static_assert(offsetof(Pair, b) == 4 && sizeof(std::uint16_t) == 2 && SIZE_MAX == UINT64_MAX);
static_assert(INT32_MIN == -2147483648LL && FLT_EPSILON == 0x1p-23f && DBL_MAX > FLT_MAX && CHAR_BIT == 8);
static_assert(std::is_same_v<std::make_unsigned_t<int>, uint32_t>);
static_assert(std::numeric_limits<short>::max() == 32767);
static_assert(-INFINITY < -FLT_MAX && std::min(3, 4) == 3 && M_PI > 3.14159 && sizeof(CUtensorMap) == 128);
__global__ void k(float* p, std::size_t n) {
  assert(n > 0);
  std::array<float, 2> pair{std::sqrt(p[0]), std::fmax(std::abs(p[1]), expf(p[2]))};
  std::swap(pair[0], pair[1]);
  std::memcpy(p, pair.data(), sizeof(pair));
  if (std::isnan(p[3])) printf("%f", NAN);
}
"""
TOOLKIT = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/cub.cuh>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <mma.h>
#include "cuda_fp16.h"
namespace cg = cooperative_groups;
__global__ void toolkit(float* p, const half* a, const __nv_bfloat16* b, const __nv_fp8_e4m3* c) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, float(*b) + float(*c));
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, a, 16);
  mma_sync(sum, left, right, sum);
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ Reduce::TempStorage storage;
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  *p = cg::reduce(warp, Reduce(storage).Sum(sum.x[0]), cg::plus<float>());
}
"""


@pytest.mark.parametrize(
    "source", [STAND_INS + TOOLKIT, TOOLKIT + STAND_INS], ids=["ours first", "ours last"]
)
@pytest.mark.slow
def test_the_usual_headers_compile_without_a_warning(sample, capsys, source):
    bundle = sample.kernel(source + STANDARD_LIBRARY).bundle()
    assert set(bundle.info("8.0", "k").functions) == {"k", "toolkit"}
    assert_mentions(bundle.ptx("8.0", "k"), "wmma.mma.sync", "shfl.sync", "sqrt.rn.f32", "vprintf")
    assert "warning" not in capsys.readouterr().err


def test_what_nvcc_allows_without_being_asked(sample):
    helpers = "constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }\nstatic const int N = 9;\n"
    assert stored(sample.kernel(helpers + storing("ceil_div(N, 2) + (INFINITY > M_PI)")).bundle()) == 6


def test_what_nvcc_gets_from_the_hosts_headers(sample):
    source = """
        #include <cmath>
        #include <cstdint>
        #define PURE constexpr
        template <class T>
        PURE
        T square(T x) { return x * x; }
        static_assert(sizeof(std::sqrt(2)) == 8 && sizeof(floor(3u)) == 8 && sizeof(sqrt(2.0f)) == 4);
    """
    mixed = "min(int64_t(7), 9L) + max(sizeof(ushort), uint64_t(1)) + min(int64_t(7), size_t(8)) + uint(0)"
    assert stored(sample.kernel(source + storing(f"square(10) + {mixed}")).bundle()) == 116


def test_a_constant_array_keeps_its_name_through_the_linker(sample, monkeypatch):
    sample.kernel("__constant__ int weights[9];\n" + storing("weights[threadIdx.x]")).hook("build_editable")
    monkeypatch.syspath_prepend(sample.root / "src")
    assert b"\0weights\0" in load_kernel("k", package="mypkg", arch="8.0").module("k").cubin


def test_a_function_that_an_old_target_lacks_names_the_way_out(sample):
    error = sample.kernel("__global__ void k(double* p) { atomicAdd(p, 1.0); }").error(archs="5.0;8.0")
    assert_mentions(error, "target 5.0", "does compile for 6.0", "arch_matrix.toml", 'targets = ">=6.0"')
    assert "does compile" not in sample.kernel(storing("oops")).error()


def test_a_source_that_no_module_uses_is_not_dropped_silently(sample, capsys):
    sample.write({"kernels/k/part.cu": "", "kernels/k/spare.cu": SAXPY, "kernels/gemm/src/g.cu": SAXPY})
    sample.kernel('#include "part.cu"\n' + SAXPY, '[[module]]\nname = "k"').bundle()
    unused = re.findall(r"(\S+) is in no module", capsys.readouterr().err)
    assert unused == ["kernels/gemm/src/g.cu", "kernels/k/spare.cu"]


def test_fixed_width_types_name_template_instances(sample):
    types = [
        "int8_t",
        "uint8_t",
        "int16_t",
        "uint16_t",
        "int32_t",
        "uint32_t",
        "int64_t",
        "uint64_t",
    ]
    source = "#include <cstdint>\ntemplate <class T> __global__ void k(T* p) { *p = 1; }\n"
    source += "".join(f"template __global__ void k<{name}>({name}*);" for name in types)
    info = sample.kernel(source).bundle().info("8.0", "k")
    assert "".join(info.function(f"k<{name}>").symbol[5] for name in types) == "ahstijlm"
    assert info.function("k<std::uint8_t>") == info.function("k<unsigned char>")
    assert info.function("k<size_t>") == info.function("k<uint64_t>")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_sources_as_editors_save_them(sample, encoding):
    def saved(text):
        return text.replace("\n", "\r\n").encode(encoding)

    sample.write({"kernels/k/a.cuh": saved("#pragma once // größe\n#define N \\\n  41\n")})
    source = '#include "a.cuh"\n/* café */\n' + storing("N + 1") + "// no newline"
    assert stored(sample.kernel(saved(source)).bundle()) == 42


def test_paths_with_spaces_and_accents(tmp_path, build_cache):
    sample = Sample(tmp_path / "mes données é").write(
        {
            "kernels/k/noyau é.cu": '#include "en tête/缓存.h"\n' + storing("N"),
            "kernels/k/en tête/缓存.h": "#define N 5",
            "kernels/k/kernel.toml": 'options = "-lineinfo"',
        }
    )
    assert stored(sample.bundle(), "noyau é") == 5


def test_includes_are_searched_as_nvcc_searches(sample, monkeypatch):
    sample.write(
        {
            "kernels/k/x/value.h": "#define X 1",
            "kernels/k/x/x.h": '#pragma once\n#include "value.h"\nstruct Once {};',
            "kernels/k/y/value.h": "#define Y 20",
            "kernels/k/y/y.h": '#include "value.h"\n#include "../x/x.h"',
            "third_party/lib/z.h": '#if __has_include("w.h") && !__has_include("no.h")\n'
            "#define Z 300\n#endif",
            "third_party/lib/w.h": "",
            "third_party/value.h": "#error the includer's own folder comes first",
            "lib/z.h": "#error the working directory is not searched",
        }
    )
    monkeypatch.chdir(sample.root)
    source = '#include "x/x.h"\n  # include "y\\y.h"\n#include <lib/z.h>\n' + storing("X + Y + Z")
    assert stored(sample.kernel(source, 'include = "../../third_party"').bundle()) == 321


def test_an_include_named_by_a_macro_is_found_and_tracked(sample):
    toml = "[[module]]\nname = 'k'\ndefines = { TABLE = '\"tables/a.inc\"' }"
    sample.kernel("#include TABLE\n" + storing("N"), toml)
    for value in (3, 4):
        assert stored(sample.write({"kernels/k/tables/a.inc": f"#define N {value}"}).bundle()) == value


def test_nothing_untracked_is_compiled(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(sample.root)
    (tmp_path / "outside.h").write_text("#define N 1")
    for name in ("../../../outside.h", tmp_path / "outside.h"):
        error = sample.kernel(f'\n#include "{name}"\n' + storing("N")).error()
        assert_mentions(error, "kernels/k/k.cu(2)", "outside the project")
    sample.kernel('#define FAR "../../../outside.h"\n#include FAR\n' + storing("N"))
    assert_mentions(sample.error(), "cannot open source file")
    assert stored(sample.kernel('#if 0\n#include "../../../outside.h"\n#endif\n' + storing(7)).bundle()) == 7


def test_kernels_are_found_by_their_source_names(sample):
    sample.kernel("""
        #include <cuda_fp16.h>
        namespace ops {
        template <class T, int N, bool B> __global__ void fill(T* p) { p[N] = T(float(B)); }
        template __global__ void fill<float, 4, true>(float*);
        template __global__ void fill<half, 8, false>(half*);
        __global__ void copy(int* p, void (*)(int)) { *p = 0; }
        }
        __global__ void twin(int* p) { *p = 1; }
        __global__ void twin(float* p) { *p = 1; }
        namespace { __global__ void hidden(int* p) { *p = 2; } }
        static __global__ void local(int* p) { *p = 3; }
        extern "C" __global__ void plain() {}
    """)
    info = sample.bundle().info("8.0", "k")
    assert set(info.functions) == {
        *("ops::fill<float, 4, true>", "ops::fill<__half, 8, false>", "ops::copy"),
        *("twin(int*)", "twin(float*)", "hidden", "local", "plain"),
    }
    assert info.function("fill<half,8,false>").symbol == "_ZN3ops4fillI6__halfLi8ELb0EEEvPT_"
    assert info.function("copy") == info.function("ops::copy")
    assert info.function("twin(float *)").symbol == info.function("_Z4twinPf").symbol
    with pytest.raises(ArgumentError, match=r"several kernels named 'twin'.*twin\(int\*\)"):
        info.function("twin")


@pytest.mark.parametrize("target", ["5.0", "12.0"])
def test_exports_and_constants(sample, target):
    source = """
        #include <ptxwheel.cuh>
        constexpr int ROWS = 32, ROWS_TOO = 1;
        __device__ int counter = 5;
        PTXWHEEL_EXPORT(rows, ROWS);
        PTXWHEEL_EXPORT(zero, 0);
        namespace inner { PTXWHEEL_EXPORT(negative, -(1LL << 40)); }
        extern "C" __global__ void k(int* p) { *p = PTXWHEEL_CONSTANT(N); counter = *p; }
    """
    bundle = sample.kernel(source, "constants = { N = 3, SPARE = false }").bundle(archs=target)
    info = bundle.info(target, "k")
    assert info.exports == {"rows": 32, "zero": 0, "negative": -(2**40)}
    assert info.resolve({"SPARE": True}) == {"N": 3}
    assert (stored(bundle, target=target), stored(bundle, target=target, N=-9)) == (3, -9)
    assert re.findall(r"\.global \.align \d+ \.\w+ (\w+)", bundle.ptx(target, "k")) == ["counter"]


def test_options_reach_the_compiler_and_the_assembler(sample):
    source = "__global__ void k(float* p) { *p = sqrtf(*p); }"
    bundle = sample.kernel(source, 'options = ["--use_fast_math", "-maxrregcount=40", "-lineinfo"]').bundle()
    assert_mentions(bundle.ptx("8.0", "k"), "sqrt.approx.ftz", '"kernels/k/k.cu"')
    assert bundle.info("8.0", "k").assembler_options == ("--maxrregcount=40", "-lineinfo")


def test_a_target_without_modules_is_not_shipped_nor_dropped_silently(sample, capsys):
    sample.kernel(toml='[[module]]\nname = "k"\ntargets = ">=8.0"')
    with pytest.raises(TargetError, match=r"shipped targets are 8\.0"):
        sample.bundle(archs="7.5;8.0").modules("7.5")
    assert "kernel k has no module for 7.5" in capsys.readouterr().err
    assert_mentions(sample.error(archs="7.5"), "No module is built for 7.5")


def test_a_compile_error_shows_file_line_module_and_target(sample):
    sample.write(
        {"kernels/k/a.cuh": "\n\n#if N == 2 && __CUDA_ARCH__ >= 900\n__device__ int x = oops;\n#endif"}
    )
    sample.kernel('#include "a.cuh"\n' + SAXPY, '[[module]]\nsource = "k.cu"\nvariants = { N = [1, 2] }')
    assert_mentions(
        sample.error(archs="8.0;9.0"), "\nkernels/k/a.cuh(4): error", "k/k_2", "target 9.0", '"oops"'
    )


def test_a_compiler_warning_is_shown_once_and_again_from_the_cache(sample, capsys):
    sample.kernel("__global__ void k() { int unused; }")
    for _ in range(2):
        sample.bundle(archs="7.0;8.0;10.0")
        assert capsys.readouterr().err.count("kernels/k/k.cu(1): warning") == 1


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        (
            SAXPY + "void launch(float* x) { saxpy<<<1, 1>>>(1, 2, x, x); }",
            ["k.cu(5)", "void launch", NVCC],
        ),
        (SAXPY + "constexpr int one() { return 1; }\nint main() {}", ["int main", NVCC]),
        (SAXPY + "int calls;", ["int calls", NVCC]),
        ("#include <torch/extension.h>\n" + SAXPY, ["k.cu(1)", "torch/extension.h", NVCC]),
        ("#include <iostream>\n" + SAXPY, [NVCC]),
        ('#include "absent.cuh"\n' + SAXPY, ["absent.cuh", "`include` folders"]),
        ("__global__ void k(uint32_t* p) { *p = 1; }", ["#include <cstdint>"]),
        (SAXPY + "// constexpr\nint f() { return 1; }", [NVCC]),
        (SAXPY + "int f() { return 1; } // not constexpr", [NVCC]),
        (storing("uint8_t(1)"), ["#include <cstdint>"]),
        ("__device__ int helper() { return 1; }", ["has no kernel", "__global__"]),
        ("template <class T> __global__ void k(T*) {}", ["has no kernel", "instantiate"]),
        (SAXPY + "\0 and more", ["kernels/k/k.cu(5)", "NUL"]),
        (
            "#include <ptxwheel.cuh>\n" + storing("PTXWHEEL_CONSTANT(N)"),
            ["constant N", "kernels/k/kernel.toml"],
        ),
        ("#include <ptxwheel.cuh>\nPTXWHEEL_EXPORT(x, 0.5);\n" + SAXPY, ["an export is an integer"]),
    ],
)
def test_what_cannot_be_a_module_says_what_to_do(sample, source, parts):
    assert_mentions(sample.kernel(source).error(), *parts)


def test_host_code_may_stay_behind_a_guard(sample):
    sample.kernel(storing(2) + "#ifndef __CUDACC_RTC__\n#include <iostream>\nint main() {}\n#endif")
    assert stored(sample.bundle()) == 2


def test_a_define_that_breaks_cudas_headers_is_named_briefly(sample):
    error = sample.kernel(toml='defines = { ROWS = 1, T = "float" }').error()
    assert_mentions(error, "The define T replaces", "more messages")
    assert len(error.splitlines()) < 60


def test_an_unknown_option(sample):
    assert_mentions(
        sample.kernel(toml='options = "--fastest"').error(), "--fastest", "`options` in kernel.toml"
    )


def test_every_broken_module_is_reported_whatever_its_stage(sample):
    sample.write(
        {
            "kernels/k/a.cu": '#include "absent.h"',
            "kernels/k/b.cu": storing("oops"),
            "kernels/k/c.cu": storing('1; asm("nonsense;")'),
            "kernels/k/d.cu": b"\0",
            "kernels/k/fine.cu": SAXPY,
            "kernels/other/e.cu": storing("unknown"),
            "kernels/other/kernel.toml": '[[module]]\nsource = "e.cu"\nvariants.N = [1, 2, 3]',
        }
    )
    error = sample.error(archs="9.0;10.0")
    assert re.findall(r"Module (\S+)", error) == ["k/a", "k/b", "k/c", "k/d", "other/e_1"]
    assert_mentions(error, "absent.h", "oops", "nonsense", "NUL", "The same goes for other/e_2, other/e_3.")
    assert "target 10.0" not in error
