"""kernel.toml."""

import subprocess
import sys

import pytest

from ptxwheel.bundle.manifest import Constant
from ptxwheel_build.config.kernel_spec import modules_for
from ptxwheel_build.config.options import Options, sort_options
from tests.support.projects import SAXPY, assert_mentions, stored, storing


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


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("-DY=1,X=2", ["-DY=1", "-DX=2"]),
        ("-D A,B -U=C,E", ["-DA", "-DB", "-UC", "-UE"]),
        ("--define-macro A=1,B --undefine-macro=C", ["-DA=1", "-DB", "-UC"]),
        (r"-DL=A\,B,N=1 '-DM=A\,B'", ["-DL=A,B", "-DN=1", "-DM=A,B"]),
        ("-DT=pair<int,int> -DS=1,2 -DF(a,b)=a", ["-DT=pair<int,int>", "-DS=1,2", "-DF(a,b)=a"]),
    ],
)
def test_a_list_of_macros_is_split_as_by_nvcc(given, words):
    assert list(sort_options([given]).compiler) == words


def test_both_macros_of_a_list_reach_the_source(sample):
    assert stored(sample.kernel(storing("10 * Y + X"), 'options = ["-DY=1,X=2"]').bundle()) == 12


@pytest.mark.parametrize(("option", "value"), [("-DN=2", 2), ("-UN", 9)])
def test_a_modules_option_overrides_a_define_at_the_top(sample, option, value):
    toml = f'defines.N = 1\n[[module]]\nname = "k"\noptions = "{option}"'
    assert stored(sample.kernel("#ifndef N\n#define N 9\n#endif\n" + storing("N"), toml).bundle()) == value


def test_a_macro_may_be_named_as_a_setting_is(sample):
    toml = '[[module]]\nname = "k"\nvariants.v = { a = { name = 1 } }\n[module.defines]\n"source" = 2'
    assert expand(sample, toml)["k"].defines == {"name": "1", "source": "2"}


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
        pytest.param("a = " + "[" * 600 + "]" * 600, ["not valid TOML"], id="deep lists"),
        pytest.param("defines" + ".a" * 20_000 + " = 1", ["too large"], id="deep keys"),
        pytest.param("#\n" * 600_000, ["too large"], id="long file"),
        pytest.param("defines.N = " + "9" * 5000, ["not valid TOML"], id="long decimal"),
        pytest.param("defines.N = 0x" + "f" * 5000, ["not valid TOML"], id="long hexadecimal"),
        (MODULE + '[module.variants]\nN = [1]\noptions = ["-DX=2"]', ["variants.options", "Move it above"]),
        (MODULE + '[module.variants.n.big]\nN = 1\ntargets = ">=9.0"', ["n.big.targets", "Move it above"]),
        ('[module]\nname = "k"\n[module.constants]\ntargets = 90', ["constants.targets", "Move it above"]),
        ('[defines]\nN = 1\n  compiler="nvcc"', ["defines.compiler", "Move it above"]),
        ("[constants]\noptions = true", ["constants.options", "Move it above"]),
        (MODULE + 'include = ["."]', ["module[1].include", "above the first [[module]]"]),
        (MODULE + 'variants.N = "64, 128"', ["variants.N", "Write a list"]),
        ('defines = "A=1 B=2"', ["defines", "Write a list"]),
        ('defines = ["A=1,B=2"]', ["defines", "Write a list"]),
        ('defines = ["-DA=1 -DFAST"]', ["defines", "Write a list"]),
        (MODULE + 'targets = [">=8.0", "<9.0"]', ["every target", '">=8.0,<9.0"']),
        (MODULE + 'targets = [">=8.0", "!=9.0a"]', ["every target"]),
        (MODULE + 'targets = "<7.5,>=9.0"', ["exclude each other"]),
        (MODULE + 'targets = "7.5,9.0,>=8.0"', ["exclude each other"]),
        (MODULE + 'targets = "<800"', ["8.0 for 800"]),
        ('options = ["-Xptxas"]', ["options", "needs a value"]),
        ("options = [3]", ["options", "list of strings"]),
        ('include = ["nowhere"]', ["include", "no folder 'nowhere'"]),
        ('include = ["../../.."]', ["include", "outside the project"]),
        ('include = ["..\\common"]', ["not valid TOML", "forward slashes"]),
        ("compact = true", ["compact", "Remove this key"]),
        ('[[module]]\nname = "k"\ncompact = false', ["module[1].compact", "Remove this key"]),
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
