"""Building .slang and .spv sources into a bundle."""

import ctypes
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest

import ptxwheel_build
from ptxwheel.bundle import Bundle, Constant, read_bundle, read_wheel
from ptxwheel.bundle.staleness import check_fresh
from ptxwheel.cli import main
from ptxwheel.errors import BundleError, TargetError
from ptxwheel.launch.arguments import may_write
from ptxwheel.spirv import SpirvModule
from ptxwheel.targets import VULKAN, parse_target, parse_targets
from ptxwheel_build.__main__ import main as build_in_place
from ptxwheel_build.compile import slang
from ptxwheel_build.config.project import DEFAULT_TARGETS, read_project
from ptxwheel_build.dist import uv_cache
from tests.support.projects import CHECKOUT, Sample, assert_mentions, members
from tests.support.shaders import assembled, integers, needs_slang, shader

pytestmark = needs_slang

SOURCE, TOML = "kernels/k/k.slang", "kernels/k/kernel.toml"
MODULE = '[[module]]\nsource = "k.slang"\n'
CONSTANT = "[SpecializationConstant] const"
NESTED = {
    TOML: 'include = ["../../common"]',
    SOURCE: shader(
        "x[0] = near() + far() + HEADER;", lead='import near_by;\nimport lib.far;\n#include "h.h"'
    ),
    "kernels/k/near-by.slang": 'module near_by;\n__include "part";\npublic int near() { return part(); }',
    "kernels/k/part.slang": "implementing near_by;\nint part() { return 1001; }",
    "kernels/k/h.h": "#define HEADER 1002",
    "common/lib/far.slang": "public int far() { return 1003; }",
}


@pytest.fixture
def project(sample):
    return sample.write({"arch_matrix.toml": 'targets = ["8.0", "vulkan1.2"]', SOURCE: shader()})


@pytest.fixture
def compiles(monkeypatch):
    """The source of each shader that Slang is run on."""
    seen, real = [], slang.Slang.compile
    monkeypatch.setattr(slang.Slang, "compile", lambda *given: seen.append(given[1][0]) or real(*given))
    return seen


def requirements(sample, monkeypatch, **settings):
    monkeypatch.chdir(sample.root)
    return ptxwheel_build.get_requires_for_build_wheel(settings)


def test_the_target_is_spelt_one_way():
    assert str(VULKAN) == "vulkan1.2"
    assert parse_targets("8.0;Vulkan1.2") == (VULKAN, parse_target("8.0"))
    assert not VULKAN.runs_on(parse_target("8.0")) and not parse_target("5.0").runs_on(VULKAN)
    with pytest.raises(TargetError, match=r'Write "vulkan1\.2"'):
        parse_target("vulkan1.3")


def test_each_kind_of_source_gets_only_its_own_targets(project, capsys):
    bundle = project.kernel().bundle()
    assert bundle.targets == parse_targets("8.0 vulkan1.2")
    assert list(bundle.info("8.0", "k").functions) == ["saxpy"]
    assert list(bundle.info(VULKAN, "k").functions) == ["k"]
    assert SpirvModule(bundle.spirv(VULKAN, "k")).version == (1, 5)
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(TargetError, match="has no PTX"):
        bundle.ptx(VULKAN, "k")
    with pytest.raises(TargetError, match="has no SPIR-V"):
        bundle.spirv("8.0", "k")
    assert project.bundle(archs="vulkan1.2").targets == (VULKAN,)
    assert project.bundle(archs="8.0").targets == parse_targets("8.0")
    project.write({TOML: MODULE + '[[module]]\nsource = "k.cu"\ntargets = "<9.0"'})
    assert list(project.bundle().info(VULKAN, "k").functions) == ["k"]


def test_a_project_of_cuda_alone_notices_nothing(project, monkeypatch, capsys):
    project.write({SOURCE: None}).kernel()
    monkeypatch.setattr(slang, "find_slang", lambda: pytest.fail("it looked for Slang"))
    assert project.bundle().targets == parse_targets("8.0")
    printed = capsys.readouterr().err
    assert not any(word in printed for word in ("warning", "shader", "vulkan"))
    assert requirements(project, monkeypatch) == []


def test_the_default_matrix_gains_the_target_and_a_written_one_is_told_to(project, capsys):
    assert read_project(project.write({"arch_matrix.toml": None}).root).targets == (VULKAN, *DEFAULT_TARGETS)
    project.kernel().write({"arch_matrix.toml": 'targets = ["8.0"]'}).bundle()
    assert 'k/k: not shipped. Add "vulkan1.2"' in capsys.readouterr().err


def test_shaders_alone_need_no_cuda_package(project, build_cache):
    absent = "sys.modules.update(dict.fromkeys(['cuda', 'nvidia', 'pycxxfilt', 'slangpy']))"
    no_toolchain = "from ptxwheel_build.compile import toolchain; del toolchain._locate"
    script = f"import sys; {absent}; {no_toolchain}; from ptxwheel_build.__main__ import main; main()"
    subprocess.run([sys.executable, "-c", script, project.root], check=True)
    assert read_bundle(project.root / "src/mypkg/_ptx/k.ptxb").targets == (VULKAN,)


def test_defines_variants_and_options(project):
    toml = """
        defines = { BASE = 1000 }
        options = ["--use_fast_math", "-DMORE=20"]
        [[module]]
        source = "k.cu"
        [[module]]
        source = "k.slang"
        name = "k_{N}"
        options = ["-O2", "-fp-mode fast", "-D LAST=300"]
        variants = { N = [1, 2] }
    """
    source = shader("x[0] = BASE + MORE + LAST + N;", threads="N * 8, 2, 1")
    bundle = project.kernel().write({TOML: toml, SOURCE: source}).bundle()
    for n in (1, 2):
        assert 1320 + n in integers(bundle, f"k_{n}")
        assert bundle.info(VULKAN, f"k_{n}").function("k").workgroup == (8 * n, 2, 1)


def test_parameters_are_laid_out_as_in_c(project):
    class Inner(ctypes.Structure):
        _fields_ = (("d", ctypes.c_double), ("v", ctypes.c_float * 3))

    fields = {
        "int n": ctypes.c_int, "half4* x": ctypes.c_void_p, "half h": ctypes.c_uint16, "Inner inner": Inner,
        "uint u": ctypes.c_uint, "float3 f": ctypes.c_float * 3, "Inner* p": ctypes.c_void_p,
        "int64_t big": ctypes.c_int64, "float2x3 m": ctypes.c_float * 6,
    }  # fmt: skip
    block = type("Block", (ctypes.Structure,), {"_fields_": list(fields.items())})
    parameters = ", ".join(f"uniform {each}" for each in fields)
    source = shader("x[0] = h;", parameters, "struct Inner { double d; float3 v; }")
    function = project.write({SOURCE: source}).bundle().info(VULKAN, "k").function("k")
    assert [(each.offset, each.size) for each in function.parameters] == [
        (getattr(block, name).offset, getattr(block, name).size) for name in fields
    ]
    kinds = "integer integer float struct integer struct integer integer struct"
    assert " ".join(each.kind for each in function.parameters) == kinds
    assert tuple(each[:3] for each in function.source_parameters[:8]) == (
        ("n", "int", None), ("x", "half4*", "float16"), ("h", "half", None), ("inner", "Inner", None),
        ("u", "unsigned int", None), ("f", "float3", None), ("p", "const Inner*", None),
        ("big", "long", None),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("a[0] = max(b[0], b[1]) + int(c != nullptr);", "a"),
        ("put(a + 1, get(b + c[0]));", "a"),
        ("int* p = a; if (c[0] > 0) p = b; *p = 1;", "ab"),
        ("for (int* p = a; p != b; p++) *p = c[0];", "a"),
        ("InterlockedAdd(a[0], b[0]);", "a"),
        ("*(float*)(uint64_t(b) + 4) = a[0];", "b"),
        ("int* all[2] = {a, b}; *all[c[0]] = 1;", "ab"),
        ("int* p; choose(p, c); *p = a[0];", "c"),
        ("*next(b) = a[0];", "b"),
        ("*(int**)a = b;", "ab"),  # a later launch could write through it
    ],
)
def test_a_pointer_that_is_only_read_is_const(project, body, written):
    lead = """
        [noinline] void put(int* p, int value) { *p = value; }
        [noinline] int get(int* p) { return *p; }
        [noinline] void choose(out int* p, int* q) { p = q; }
        [noinline] int* next(int* p) { return p + 1; }
    """
    source = shader(body, "uniform int* a, uniform int* b, uniform int* c", lead)
    function = project.write({SOURCE: source}).bundle().info(VULKAN, "k").function("k")
    assert "".join(each.name for each in function.source_parameters if may_write(each)) == written


def test_slangs_standard_modules_can_be_imported(project):
    toml = MODULE + 'options = ["-experimental-feature"]'
    assert project.write({SOURCE: shader(lead="import slang.neural;"), TOML: toml}).bundle().targets


def test_constants_and_the_workgroup_memory_that_they_size(project):
    lead = """
        [SpecializationConstant] const int ROWS = 1;
        [SpecializationConstant] const uint OWN = 7;
        [vk::constant_id(9)] const bool PAD = false;
        [SpecializationConstant] const float SCALE = 2;
        groupshared float tile[ROWS][32 + (PAD ? 1 : 0)];
    """
    body = "tile[x[1]][x[2]] = OWN * SCALE; GroupMemoryBarrierWithGroupSync(); x[0] = int(tile[x[3]][0]);"
    source = shader(body, lead=lead) + shader(name="plain")
    bundle = project.write({SOURCE: source, TOML: "[constants]\nROWS = [4, 8]\nOTHER = 3"}).bundle()
    info, spirv = bundle.info(VULKAN, "k"), SpirvModule(bundle.spirv(VULKAN, "k"))
    assert info.constants == {
        "ROWS": Constant(4, (4, 8)), "OTHER": Constant(3, None, False), "OWN": Constant(7),
        "PAD": Constant(0, (0, 1)),
    }  # fmt: skip
    assert info.constant_ids == {"ROWS": 0, "OWN": 1, "PAD": 9}
    assert {name: each.shared_bytes for name, each in info.functions.items()} == {"k": 512, "plain": 0}
    assert spirv.workgroup_bytes(info.resolve({"ROWS": 8, "PAD": True})) == 8 * 33 * 4


def test_cooperative_matrices(project, capsys):
    lead = "using namespace linalg;\ntypealias M<T : __BuiltinArithmeticType, let use : CoopMatMatrixUse> ="
    lead += " CoopMat<T, MemoryScope.Subgroup, 16, 16, use>;"
    body = """
        let a = M<half, CoopMatMatrixUse.MatrixA>.Load<CoopMatMatrixLayout.RowMajor>(x, 0, 16);
        let b = M<half, CoopMatMatrixUse.MatrixB>.Load<CoopMatMatrixLayout.RowMajor>(x, 256, 16);
        let c = coopMatMulAdd<float, false>(a, b, M<float, CoopMatMatrixUse.MatrixAccumulator>(0.0));
        c.Store<CoopMatMatrixLayout.RowMajor>(y, 0, 16);
    """
    bundle = project.write({SOURCE: shader(body, "uniform half* x, uniform float* y", lead)}).bundle()
    assert {1, 9, 5347, 6022} <= set(bundle.info(VULKAN, "k").capabilities)
    assert "warning" not in capsys.readouterr().err


def test_imports_and_includes_are_in_the_key_and_are_no_modules(project, compiles):
    bundle = project.write(NESTED).bundle()
    assert list(bundle.modules(VULKAN)) == ["k"]
    compiles.clear()
    assert project.bundle().spirv(VULKAN, "k") == bundle.spirv(VULKAN, "k")
    assert f"./{SOURCE}" not in compiles
    for number, name in enumerate(["kernels/k/part.slang", "kernels/k/h.h", "common/lib/far.slang"], 1001):
        project.write({name: NESTED[name].replace(str(number), str(number + 1000))})
        assert number + 1000 in integers(project.bundle())


def test_the_same_bytes_from_any_folder_and_line_ending(project, tmp_path):
    first = project.write(NESTED).hook("build_wheel")
    moved = Sample(tmp_path / "a földer")
    shutil.copytree(project.root, moved.root, dirs_exist_ok=True)
    moved.write({name: text.replace("\n", "\r\n").encode() for name, text in NESTED.items()})
    second = moved.hook("build_wheel", {"build-cache": str(tmp_path / "empty")})
    assert members(first) == members(second)
    assert b"kernels" not in read_wheel(first)[0].spirv(VULKAN, "k")


def test_the_sdist_and_uvs_keys_have_every_import(project):
    with tarfile.open(project.write({**NESTED, "common/unused.slang": ""}).hook("build_sdist")) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names >= set(NESTED) and "common/unused.slang" not in names
    assert uv_cache._inputs(read_project(project.root)) >= set(NESTED)


@pytest.mark.parametrize(
    "changed", ["common/lib/far.slang", "kernels/k/new.slang", "kernels/k/lib/far.slang"]
)
def test_an_editable_install_goes_stale(project, changed):
    build_in_place([str(project.write(NESTED).root)])
    bundle = read_bundle(project.root / "src/mypkg/_ptx/k.ptxb")
    check_fresh(bundle)
    project.write({changed: "// edited"})
    with pytest.raises(BundleError, match="stale"):
        check_fresh(bundle)


def test_an_error_has_its_file_and_line(project):
    error = project.write({**NESTED, "common/lib/far.slang": "\n\npublic int far() { return oops; }"}).error()
    assert_mentions(error, "Module k/k (kernels/k/k.slang)", "common/lib/far.slang:3:", "oops")
    assert "ptxwheel-" not in error and "entry point" not in error


def test_a_warning_is_repeated_from_the_cache(project, capsys):
    project.write({SOURCE: shader(lead="#warning look here")})
    for _ in range(2):
        project.bundle()
        assert_mentions(capsys.readouterr().err, "warning: in k/k", "kernels/k/k.slang:1", "look here")


def test_an_import_from_outside_the_project_is_refused(project, tmp_path):
    (tmp_path / "outside.slang").write_text("public int f() { return 1; }")
    source = shader("x[0] = f();", lead=f'import "{tmp_path.as_posix()}/outside.slang";')
    assert "outside the project" in project.write({SOURCE: source}).error()


@pytest.mark.parametrize(
    ("source", "toml", "parts"),
    [
        (shader("b[0] = 1;", "", "RWStructuredBuffer<int> b;"), "", ["k binds b", "uniform float* x"]),
        (shader("x[0] = a[x[1]];", "uniform int* x, uniform int a[31]"), "", ["132 bytes", "hold 128"]),
        ('[shader("fragment")] float4 paint() : SV_Target { return 1; }', "", ["paint is a fragment shader"]),
        ("int helper() { return 1; }", "", ["no entry point", "numthreads"]),
        (shader(lead=f"{CONSTANT} int N = 8;", threads="N, 1, 1"), "", ["not fixed"]),
        (shader("x[0] = int(N);", lead=f"{CONSTANT} float N = 8;"), "constants.N = 1", ["float"]),
        (shader("x[0] = N;", lead=f"{CONSTANT} bool N = true;"), "constants.N = 2", ["bool"]),
        (shader(), MODULE + 'targets = ">=8.0"', ["targets", "built for vulkan1.2"]),
        (shader(), MODULE + 'compiler = "nvcc"', ["compiler", "for CUDA sources"]),
        (shader(), MODULE + 'options = ["-target hlsl"]', ["-target cannot be used"]),
        (shader(), 'options = ["-O2"]', ["options", "in a [[module]]"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)  # fmt: skip
def test_what_cannot_run_is_refused_by_name(project, source, toml, parts):
    assert_mentions(project.write({SOURCE: source, TOML: toml}).error(), *parts)


@pytest.mark.parametrize("name", ["k.comp", "other.SLANG"])
def test_a_shader_of_another_kind_is_not_taken_for_cuda(project, name):
    error = project.write({f"kernels/k/{name}": "", TOML: f'[[module]]\nsource = "{name}"'}).error()
    assert_mentions(error, "Slang in a .slang file", name)


def test_a_shader_in_no_module_is_pointed_out(project, capsys):
    project.write({TOML: MODULE, "kernels/k/forgotten.slang": shader()}).bundle()
    assert "forgotten.slang is in no module" in capsys.readouterr().err


def test_a_cuda_module_cannot_ask_for_the_target(project):
    error = project.kernel(toml='[[module]]\nsource = "k.cu"\ntargets = "vulkan1.2"').error()
    assert "only for modules whose source is a .slang or .spv" in error


def test_a_spv_source_is_described_alike_and_needs_no_slang(project, monkeypatch):
    compiled = project.bundle()
    code = compiled.spirv(VULKAN, "k")
    project.write({SOURCE: None, "kernels/k/k.spv": code, TOML: '[[module]]\nsource = "k.spv"'})
    monkeypatch.setattr(slang, "find_slang", lambda: pytest.fail("it looked for Slang"))
    assert project.bundle().info(VULKAN, "k") == compiled.info(VULKAN, "k")
    assert project.bundle().spirv(VULKAN, "k") == code
    assert requirements(project, monkeypatch) == []
    assert "SPIR-V 1.6" in project.write({"kernels/k/k.spv": assembled(version=(1, 6))}).error()
    assert "spirv-as" in project.write({"kernels/k/k.spv": "; SPIR-V\nOpCapability Shader"}).error()
    assert "cut short" in project.write({"kernels/k/k.spv": code[:-8]}).error()


def test_damaged_spirv_is_refused(project):
    path = project.hook("build_wheel")
    data = members(path)["mypkg/_ptx/k.ptxb"]
    damaged = bytearray(data)
    damaged[data.index(b"\xfd7zXZ") + 60] ^= 1
    with pytest.raises(BundleError, match="damaged"):
        Bundle(bytes(damaged), "k").spirv(VULKAN, "k")


def test_slang_is_asked_for_only_when_it_is_needed(project, monkeypatch):
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert slang.REQUIREMENT in extras["slang"] and slang.REQUIREMENT in (CHECKOUT / "run-tests").read_text()
    assert requirements(project.kernel(), monkeypatch) == [slang.REQUIREMENT]
    assert requirements(project, monkeypatch, archs="8.0") == []
    monkeypatch.setattr(slang, "find_slang", lambda: None)
    assert "ptxwheel[slang]" in project.error()


@pytest.mark.parametrize(
    ("name", "answer", "machine"),
    [
        ("libc_ver", ("glibc", "2.31"), "Linux without glibc 2.34"),
        ("libc_ver", ("", ""), "Linux without glibc 2.34"),
        ("machine", "ppc64le", "Linux on ppc64le"),
    ],
)
def test_where_slang_has_no_wheel_the_target_is_left_out(project, monkeypatch, capsys, name, answer, machine):
    monkeypatch.setattr(platform, name, lambda: answer)
    monkeypatch.setattr(slang, "find_slang", lambda: None)
    assert requirements(project.kernel(), monkeypatch) == []
    assert project.bundle().targets == parse_targets("8.0")
    assert_mentions(capsys.readouterr().err, "vulkan1.2 is left out", machine)
    assert_mentions(project.write({"kernels/k/k.cu": None}).error(), "Nothing can be built", machine)


def test_inspect_shows_shaders(project, capsys):
    wheel = str(project.kernel().hook("build_wheel"))
    capsys.readouterr()
    assert main(["inspect", wheel]) == 0
    assert_mentions(capsys.readouterr().out, "SPIR-V", "Vulkan 1.2", "CUDA 12.0")
    assert main(["inspect", wheel, "--target", "vulkan1.2"]) == 0
    printed = capsys.readouterr().out
    assert "32x1x1" in printed and "k(int* x)" in printed and "CUDA" not in printed
    assert main(["inspect", wheel, "--json"]) == 0
    (module,) = json.loads(capsys.readouterr().out)["kernels"][0]["targets"][0]["modules"]
    assert (module["spirv_version"], module["functions"][0]["workgroup"]) == ("1.5", [32, 1, 1])
