"""kernel.toml."""

import subprocess
import sys

import pytest

from ptxwheel.bundle.manifest import Constant
from ptxwheel_build.config.kernel_spec import modules_for
from ptxwheel_build.config.options import Options, sort_options
from tests.backend.projects import SAXPY, assert_mentions


def expand(sample, toml, target="8.0"):
    return {
        module.name: module for module in modules_for(sample.kernel(toml=toml).root / "kernels/k", target)
    }


def test_without_modules_each_file_is_one(sample):
    sample.write({"kernels/k/other.cu": SAXPY, "kernels/k/helper.cuh": ""})
    modules = expand(sample, 'defines = ["N=4", "FAST"]')
    assert {name: (m.source.name, m.defines) for name, m in modules.items()} == {
        "k": ("k.cu", {"N": "4", "FAST": "1"}),
        "other": ("other.cu", {"N": "4", "FAST": "1"}),
    }


def test_variants_multiply_and_inner_settings_win(sample):
    modules = expand(
        sample,
        """
        defines = { A = 1, B = true, SIZE = 0 }
        constants = { FLAG = false, WAYS = [2, 4], COUNT = -7 }
        [[module]]
        name = "k_{type}_{SIZE}"
        source = "k.cu"
        defines = { A = 2.5 }
        constants = { FLAG = true }
        variants = { type = { f = { T = "float" }, u = { T = "unsigned int", A = 3 } }, SIZE = [64, 128] }
        """,
    )
    assert list(modules) == ["k_f_64", "k_f_128", "k_u_64", "k_u_128"]
    assert modules["k_f_128"].defines == {"A": "2.5", "B": "1", "SIZE": "128", "T": "float"}
    assert modules["k_u_64"].defines == {"A": "3", "B": "1", "SIZE": "64", "T": "unsigned int"}
    assert modules["k_u_64"].constants == {
        "FLAG": Constant(1, (0, 1)),
        "WAYS": Constant(2, (2, 4)),
        "COUNT": Constant(-7, None),
    }


def test_name_and_source_default_to_each_other(sample):
    assert list(expand(sample, '[module]\nname = "k"')) == ["k"]
    toml = '[[module]]\nsource = "k.cu"\nvariants = { T = ["float", "unsigned int"] }'
    assert list(expand(sample, toml)) == ["k_float", "k_unsigned_int"]


def test_a_name_recurs_on_targets_that_do_not_overlap(sample):
    toml = """
        [[module]]
        name = "k"
        targets = "9.0a"
        defines = { FAST = 1 }
        [[module]]
        name = "k"
        targets = ">=8.0,!=9.0a"
    """
    assert expand(sample, toml, "9.0a")["k"].defines == {"FAST": "1"}
    assert expand(sample, toml, "9.0")["k"].defines == {}
    assert expand(sample, toml, "7.5") == {}


def test_options_as_nvcc_takes_them():
    given = ["-O3 --use_fast_math", "-Xptxas", "-v,-O2", "-maxrregcount", "64", "-D", "N=1", "-std c++20"]
    assert sort_options(given) == Options(
        ("--use_fast_math", "-DN=1", "-std=c++20"), ("-O2", "--maxrregcount=64")
    )


MODULE = '[[module]]\nsource = "k.cu"\n'
TOO_MANY = ", ".join(f"A{i} = [0, 1, 2, 3]" for i in range(30))


@pytest.mark.parametrize(
    ("toml", "parts"),
    [
        ("[constant]\nA = 1", ["constant: unknown key", "Did you mean 'constants'?"]),
        ("[[modules]]", ["Did you mean 'module'?"]),
        (MODULE + "variant = {}", ["module[1].variant: unknown key", "Did you mean 'variants'?"]),
        (
            MODULE + '[[module]]\nsource = "kk.cu"',
            ["module[2].source", "no file 'kk.cu'", "Did you mean 'k.cu'?"],
        ),
        ("[[module]]", ["module[1].source: missing"]),
        ('module = ["k.cu"]', ["module: expected [[module]] tables"]),
        (MODULE + f"variants = {{ {TOO_MANY} }}", ["module[1].variants", "limit of 512", "[constants]"]),
        (MODULE + "variants = { N = [] }", ["variants.N", "no values"]),
        (MODULE + "variants = { N = [1, 1] }", ["variants.N", "repeats"]),
        (MODULE + "variants = { n = { small = 1 } }", ["variants.n.small", "expected a table"]),
        (MODULE + 'name = "k"\nvariants = { N = [1, 2] }', ["module[1].name", "Put {N} in it"]),
        (MODULE + 'name = "k{size}"\nvariants = { SIZE = [1] }', ["{size} is not an axis", "SIZE"]),
        (MODULE + MODULE, ["two modules are named 'k' on target 8.0"]),
        (MODULE + 'targets = ">=9.0a"', ["module[1].targets", 'List "9.0a" by itself']),
        ("defines = { N = [1, 2] }", ["defines.N", "a define is"]),
        ('defines = { "A B" = 1 }', ["not a C identifier"]),
        ("constants = { EPS = 0.5 }", ["constants.EPS", "int32"]),
        ("constants = { N = 2147483648 }", ["constants.N", "int32"]),
        ('options = ["-arch=sm_80"]', ["options", "arch_matrix.toml"]),
        ('options = ["-I../x"]', ["options", "`include`"]),
        ('options = ["-Xptxas=-arch=sm_90"]', ["options", "-Xptxas=-arch=sm_90 cannot be used"]),
        ('options = ["-Xptxas", "-O2,--options-file=x"]', ["-Xptxas=--options-file=x cannot be used"]),
        ('options = ["--ptxas-options=--version"]', ["-Xptxas=--version cannot be used"]),
        ('options = ["-Xptxas=-dlcm,-e"]', ["-Xptxas=-dlcm cannot be used"]),
        ('options = ["-rdc=true"]', ["options", 'source = ["a.cu", "b.cu"]']),
        ('options = ["-Xcompiler", "-fPIC"]', ["options", 'compiler = "nvcc"']),
        ('compiler = "nvcc"\noptions = "-Xcompiler=-O2,-I/x"', ["options", "`include`"]),
        ('compiler = "nvcc"\noptions = "--options-file x"', ["options", "untracked files"]),
        ('compiler = "nvcc"\noptions = "-lcublas"', ["options", "links no library"]),
        ('compiler = "nvc"', ["compiler", "Did you mean 'nvcc'?"]),
        ('headers = ["nvidia-cutlass>=4"]', ["headers", "[build-system] requires"]),
        ('headers = ["cutlass.h"]', ["headers", "not the name of a distribution"]),
        pytest.param("a = " + "[" * 600 + "]" * 600, ["more than 64 deep"], id="deep lists"),
        pytest.param("defines" + ".a" * 2000 + " = 1", ["more than 64 deep"], id="deep keys"),
        pytest.param("defines.N = " + "9" * 5000, ["more than 128 bits"], id="long decimal"),
        pytest.param("defines.N = 0x" + "f" * 5000, ["more than 128 bits"], id="long hexadecimal"),
        ('options = ["-Xptxas"]', ["options", "needs a value"]),
        ("options = [3]", ["options", "list of strings"]),
        ('include = ["nowhere"]', ["include", "no folder 'nowhere'"]),
        ('include = ["../../.."]', ["include", "outside the project"]),
        ('include = ["..\\common"]', ["not valid TOML", "forward slashes"]),
        ('interface = "mypkg.Thing"', ["interface", "package.module:Class"]),
    ],
)
def test_a_mistake_names_file_key_and_remedy(sample, compiles, toml, parts):
    assert_mentions(sample.kernel(toml=toml).error(), "kernels/k/kernel.toml", *parts)
    assert not compiles


def test_expanding_needs_neither_cuda_nor_setuptools(sample):
    script = f"""
import sys
from ptxwheel_build.config.kernel_spec import modules_for
assert modules_for({str(sample.kernel().root / "kernels/k")!r}, "8.0")
print([name for name in sys.modules if name.startswith(("cuda.bindings", "setuptools"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_mistakes_in_two_kernels_are_both_reported(sample):
    sample.kernel(toml="one = 1").write({"kernels/other/kernel.toml": "two = 2"})
    assert_mentions(sample.error(), "k/kernel.toml: one", "other/kernel.toml: two")


def test_a_compact_module_shares_its_compile_with_blackwell(sample):
    toml = (
        'compact = true\n[[module]]\nname = "k"\n[[module]]\nname = "whole"\nsource = "k.cu"\ncompact = false'
    )
    bundle = sample.kernel(toml=toml).bundle(archs="8.0;10.0")
    assert [bundle.info("10.0", name).measured_on for name in ("k", "whole")] == ["8.0", "10.0"]
    assert [record.get("compact") for record in bundle.modules("10.0").records.values()] == [True, None]
    assert bundle.ptx("8.0", "k") == bundle.ptx("8.0", "whole")
    assert_mentions(sample.kernel(toml='compact = "yes"').error(), "compact", "expected true or false")
