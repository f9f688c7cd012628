"""The compiler decides what an #include means, and the stand-in standard headers act as the real ones."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from ptxwheel_build.config.project import read_project
from ptxwheel_build.dist.sdist import needed_files
from tests.support.projects import SAXPY, assert_mentions, stored, storing
from tests.support.samples import FACTS, LAYOUTS, POWERS, check_powers

TWINS = {
    **{f"kernels/k/{name}/x.h": '#define H "cfg.h"\n#include H\n' for name in "ab"},
    "kernels/k/a/cfg.h": "#define N 111",
    "kernels/k/b/cfg.h": "#define N 222",
}


@pytest.mark.parametrize(
    "includes",
    [
        '#if 0\n#include "b/x.h"\n#endif\n#include "a/x.h"',
        '#include "a/x.h"\n#if 0\n#include "b/x.h"\n#endif',
        '/*\n#include "b/x.h"\n*/\n#include "a/x.h"',
        '#inc\\\nlude \\\n"a/x.h"',
        '# /* one */ include /* two */ "a/x.h"',
        '/* a\n comment */ #include "a/x.h"',
        '%:include "a/x.h"',
        "#define TEXT(x) #x\n#include TEXT(a/x.h)",
        '#define UP "../k/b/../a/x.h"\n#include UP',
    ],
)
def test_a_header_is_the_one_that_the_preprocessor_finds(sample, includes):
    assert stored(sample.write(TWINS).kernel(f"{includes}\n{storing('N')}").bundle()) == 111


def test_a_macro_may_name_a_header_in_another_folder(sample):
    sample.write({"kernels/k/name.h": '#define H "../../vendor/n.h"', "vendor/n.h": "#define N 5"})
    assert stored(sample.kernel('#include "name.h"\n#include H\n' + storing("N")).bundle()) == 5


def test_include_next(sample):
    sample.write({"one/n.h": "#include_next <n.h>\n#define N (M + 1)", "two/n.h": "#define M 5"})
    sample.kernel("#include <n.h>\n" + storing("N"), 'include = ["../../one", "../../two"]')
    assert stored(sample.bundle()) == 6


def test_text_that_only_looks_like_a_directive_is_left_alone(sample):
    source = 'constexpr char TEXT[] = R"(\n#include "a.h"\n)";\n' + storing("sizeof(TEXT)")
    assert stored(sample.kernel(source).write({"kernels/k/a.h": ""}).bundle()) == 17


@pytest.mark.parametrize(
    "literal", [r'"#include <a\n>"', 'R"(\n#include "a\\n"\n)"', '"\\\n#include <a\\n>"', r'"#include" "\n"']
)
def test_a_literal_keeps_its_backslashes(sample, literal):
    counter = "constexpr int slashes(const char* s) { return *s ? (*s == '/') + slashes(s + 1) : 0; }\n"
    source = f"{counter}constexpr int N = slashes({literal});\n{storing('N + 1')}"
    assert stored(sample.kernel(source).bundle()) == 1


TESTED = "#define N 2\n#else\n#define N 1\n#endif\n" + storing("N")


@pytest.mark.parametrize(
    ("files", "lead"),
    [
        ({"kernels/k/.local.h": ""}, '#define H ".local.h"\n#if __has_include(H)'),
        (
            {"kernels/k/a/t.h": '#define HAS __has_include("n.h")', "kernels/k/n.h": ""},
            '#include "a/t.h"\n#if HAS',
        ),
        (
            {"kernels/c/n.h": ""},
            "#define S(x) T(x)\n#define T(x) #x\n#define D ../c\n#if __has_include(S(D/n.h))",
        ),
        ({"kernels/k/n.h": ""}, '/* #include "*/ #if __has_include("n.h")'),
        ({"kernels/k/n.h": "", "kernels/k/kernel.toml": "defines.HAS = '__has_include(\"n.h\")'"}, "#if HAS"),
    ],
    ids=["hidden", "tested elsewhere", "pieced together", "after a comment", "in a define"],
)
def test_a_header_that_is_only_tested_for_is_seen_and_goes_in_the_sdist(sample, files, lead):
    assert stored(sample.kernel(f"{lead}\n{TESTED}").write(files).bundle()) == 2
    assert files.keys() <= set(needed_files(read_project(sample.root)))


SHADOW = {"vendor/float.h": "#include_next <float.h>\n#define PATCHED"}
SHADOWED = f"#include <cfloat>\n#ifdef PATCHED\n{TESTED}"


def test_a_header_that_only_a_library_includes_is_not_passed_over(sample):
    sample.write({"vendor/other.h": ""}).kernel(SHADOWED, 'include = ["../../vendor"]')
    assert stored(sample.bundle()) == 1
    assert_mentions(sample.write(SHADOW).error(), "vendor/float.h", "#if 0")
    assert stored(sample.kernel(f"#if 0\n#include <float.h>\n#endif\n{SHADOWED}").bundle()) == 2


def test_nor_is_it_taken_untracked_from_another_module(sample):
    sample.write(SHADOW | {"kernels/k/other.cu": f"#if 0\n#include <float.h>\n#endif\n{SAXPY}"})
    assert_mentions(sample.kernel(SHADOWED, 'include = ["../../vendor"]').error(), "vendor/float.h", "#if 0")


def test_a_macro_cannot_bring_in_an_untracked_file(sample, tmp_path):
    (tmp_path / "n.h").write_text("#define N 1")
    sample.kernel(f'#define H "{tmp_path / "n.h"}"\n#include H\n' + storing("N"))
    assert_mentions(sample.error(), "n.h", "outside the project")


@pytest.mark.parametrize(
    "line", ["/* 0 */ " * 5000, "/* #include < */ " * 5000], ids=["comments", "brackets"]
)
def test_a_long_line_of_comments_builds(sample, line):
    assert stored(sample.kernel(f"{line}\n{storing(3)}").bundle()) == 3


def test_a_source_that_reads_the_clock_is_warned_of(sample, capsys):
    sample.kernel(storing("__TIME__[7]")).bundle()
    assert "kernels/k/k.cu uses __DATE__ or __TIME__" in capsys.readouterr().err


def test_the_stand_ins_have_the_types_of_the_real_headers(sample, capsys):
    clashing = "#include <cuda_pipeline.h>\n#include <cuda_awbarrier.h>\n#include <cuda/std/cstdint>\n"
    more = "static_assert(std::is_same_v<cuda::std::uint64_t, size_t> && __CUDACC_RTC__);\n"
    assert sample.kernel(clashing + FACTS + more + SAXPY).bundle().info("8.0", "k").int64_type == "long"
    assert "warning" not in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
def test_those_are_the_types_of_the_real_headers():
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=FACTS.encode(), check=True)


def test_complex_numbers_lie_in_a_struct_as_under_nvcc_and_compute(sample, on_cpu):
    source = """
        extern "C" __global__ void k(const Scaled* in, std::complex<float>* out) {
          const std::complex<float> z = in->z;
          std::complex<float> w = 2.f / z - z * in->scale;
          w *= std::complex<double>(0, 1), w += 1;
          out[0] = w, out[1] = std::exp(-z) + std::conj(z), out[2] = std::polar(std::abs(z), arg(z));
          out[3] = std::pow(z, 2.f), out[4] = {float(z == z), std::norm(2.f) + std::sqrt(9.f)};
        }
    """
    out, z = np.zeros(5, np.complex64), 0.5 - 2j
    kernel = on_cpu(sample.kernel(LAYOUTS + source).bundle(), "k")
    kernel(np.float32([3, z.real, z.imag]), out, grid=1, block=1)
    expected = [(2 / z - z * 3) * 1j + 1, np.exp(-z) + z.conjugate(), z, z * z, 1 + 7j]
    np.testing.assert_allclose(out, expected, rtol=1e-5)


def test_an_integer_power_is_taken_in_double(sample, on_cpu):
    check_powers(sample.kernel(POWERS).bundle(), on_cpu)


def test_an_integer_power_changes_no_name(sample):
    names = ["freqAz", "freqJz", "power"]
    source = "".join(f"__global__ void {name}(float* p) {{ *p = pow(*p, 3); }}\n" for name in names)
    assert list(sample.kernel(source).bundle().info("8.0", "k").functions) == names


@pytest.mark.parametrize(
    "lead",
    [
        "namespace std { template <> struct numeric_limits<S<int>> { static const int digits = 7; }; }",
        "namespace std {\ntemplate <class T>\nclass numeric_limits<S<T>> { public: enum { digits = 7 }; }; }",
        "template <> struct std::numeric_limits<S<int>> { static const int digits = 7; };",
        "namespace cuda::std { template <> struct numeric_limits<S<int>> { enum { digits = 7 }; }; }\n"
        "using namespace std;\nstatic_assert(numeric_limits<float>::digits == 24);",
    ],
)
def test_numeric_limits_can_be_specialised(sample, lead):
    use = storing("std::numeric_limits<const S<int>>::digits + std::numeric_limits<float>::digits")
    source = f"#include <limits>\ntemplate <class> struct S {{}};\n{lead}\n{use}"
    assert stored(sample.kernel(source).bundle()) == 7 + 24


def test_assert_is_back_once_ndebug_is_gone(sample):
    source = "#define NDEBUG\n#include <assert.h>\n#undef NDEBUG\n#include <assert.h>\n"
    assert "__assertfail" in sample.kernel(source + storing("1; assert(p[1])")).bundle().ptx("8.0", "k")


@pytest.mark.parametrize(
    ("lead", "expression"),
    [
        ("", "[&] __device__ (int i) { return i + 2; }(5)"),
        ("struct S { __extension__ union { int a; float b; }; };", "S{7}.a"),
        ("", "int((__int128(7) << 70) >> 70)"),
        ("#include <cub/cub.cuh>", "std::max(7, 2)"),
        (
            "#include <cmath>\nusing namespace std;",
            "sizeof(isnan(1.f) ? 1 : 0) + sizeof(std::isnan(1.f)) + 2",
        ),
    ],
)
@pytest.mark.slow
def test_what_nvcc_takes_builds(sample, lead, expression):
    sample.kernel(f"{lead}\n{storing(expression)}", 'options = ["--extended-lambda"]')
    assert stored(sample.bundle()) == 7


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("#include <curand_kernel.h>", ['headers = ["nvidia-curand-cu12"]', "[build-system] requires"]),
        ("#include <cute/tensor.hpp>", ['headers = ["nvidia-cutlass"]']),
        ("#include <cublas_v2.h>", ['headers = ["nvidia-cublas"]', 'compiler = "nvcc"']),
        ("#include <thrust/device_vector.h>", ['compiler = "nvcc"']),
        ("#include <cub/util_type.cuh>\n" + storing("std::max(1, 2)"), ["Add #include <algorithm>"]),
        (storing("std::numeric_limits<int>::max()"), ["Add #include <limits>"]),
        (
            "#include <type_traits>\nstruct S;\nnamespace std { template <> struct is_signed<S> {}; }",
            ["from outside any namespace"],
        ),
        (
            "#include <cstdint>\n__global__ void add(uint64_t* p) { atomicAdd(p, 1); }",
            ["atomicAdd", "Cast the pointer"],
        ),
        ("#include <complex>\nusing namespace std;\ntypedef complex<float> Z;", ["Write std::complex"]),
        (storing("FLT_MAX > 1"), ["Add #include <cfloat>"]),
    ],
)
@pytest.mark.slow
def test_a_refusal_names_what_helps(sample, source, parts):
    assert_mentions(sample.kernel(f"{source}\n{SAXPY}").error(), *parts)
