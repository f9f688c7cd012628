"""[[tool.ptxwheel.extension]]: its configuration, wheels, sdists and editable installs."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

import ptxwheel_build
from ptxwheel.bundle import Bundle
from ptxwheel_build.compile.toolchain import NVCC_REQUIREMENTS
from ptxwheel_build.config.project import read_project
from ptxwheel_build.errors import BuildError
from tests.support.extensions import EXTENSION, STORING, unpacked, with_extension
from tests.support.projects import assert_mentions, call_hook, members, stored, storing
from tests.support.samples import needs, needs_nvcc

NAMED = '\n[[tool.ptxwheel.extension]]\nname = "mypkg._C"\n'


@pytest.fixture(scope="module")
def shared_build_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("build-cache")


@pytest.fixture
def project(sample, shared_build_cache, monkeypatch):
    """The tests share a build cache, so that the runtime is compiled once."""
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(shared_build_cache))
    return with_extension(sample)


def run_stored(site, name="mypkg._C", arch="8.0"):
    """What the installed library's `stored` returns on the CPU device, or the error."""
    program = f"import site, ptxwheel; site.addsitedir({str(site)!r})\n"
    program += f"print(ptxwheel.load_library({name!r}).stored())"
    environment = os.environ | {"PTXWHEEL_DEVICE": "cpu", "PTXWHEEL_CPU_ARCH": arch}
    done = subprocess.run(
        [sys.executable, "-P", "-c", program], env=environment, capture_output=True, text=True
    )
    return done.stderr if done.returncode else int(done.stdout)


def failure(project, **settings):
    with pytest.raises(SystemExit) as caught:
        project.hook("build_wheel", settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ('\n[[tool.ptxwheel.extension]]\nsources = "csrc/*"', ["extension[1].name", "missing"]),
        (EXTENSION.replace("mypkg._C", "my-pkg/_C"), ["cannot be imported"]),
        (EXTENSION + EXTENSION, ["extension[2].name", "two extensions"]),
        (NAMED, ["sources", "missing"]),
        (NAMED + 'sources = "csrc/*.cpp"', ["no file matches 'csrc/*.cpp'"]),
        (NAMED + 'sources = "csrc"', ['Write "csrc/*"']),
        (NAMED + 'sources = ["csrc/k.cu", "csrc/value.h"]', ["'csrc/value.h'", "under `include`"]),
        (NAMED + 'sources = "../*.cu"', ["outside the project"]),
        (NAMED + "sources = [1]", ["list of strings"]),
        (EXTENSION + 'include = "third_party/glm"', ["no folder", "git submodule"]),
        (EXTENSION + 'include = "/usr/local/cuda/include"', ["outside", "need no mention"]),
        (EXTENSION + "include_dirs = []", ["Write `include`"]),
        (EXTENSION + "extra_compile_args = []", ["-Xcompiler"]),
        (EXTENSION + "defnies = []", ["Did you mean 'defines'?"]),
        (EXTENSION + 'options = "-rdc=true"', ["module of its own"]),
        (EXTENSION + 'options = "-gencode arch=compute_80,code=sm_80"', ["arch_matrix.toml"]),
    ],
)
def test_a_mistake_in_the_table_names_its_key_and_remedy(sample, table, words):
    with pytest.raises(BuildError) as caught:
        read_project(with_extension(sample, table=table).root)
    assert_mentions(str(caught.value), "pyproject.toml", *words)


def test_a_folder_named_kernels_may_hold_an_extensions_sources(sample):
    with_extension(sample, table=NAMED + 'sources = "kernels/**/*.cu"').write({"kernels/a/k.cu": STORING})
    assert read_project(sample.root).kernels == ()


def test_the_build_asks_for_nvcc_and_for_the_headers_that_sources_name(project):
    def asked():
        with contextlib.chdir(project.root):
            return {each for each in ptxwheel_build.get_requires_for_build_wheel() if "nvidia" in each}

    assert asked() == set(NVCC_REQUIREMENTS)
    project.write({"csrc/value.h": "#include <cublas_v2.h>\n"})
    assert [each.partition("==")[0] for each in asked() - set(NVCC_REQUIREMENTS)] == ["nvidia-cublas"]


@needs_nvcc
def test_one_wheel_serves_every_python_and_gpu_with_no_cubin_or_cuda_library(project, tmp_path):
    header = "#ifdef __CUDA_ARCH__\n#define VALUE __CUDA_ARCH__\n#else\n#define VALUE 0\n#endif\n"
    project.write({"csrc/value.h": header}).kernel(storing(5))
    wheel = project.hook("build_wheel", {"archs": "5.0 8.0 8.6"})
    assert re.fullmatch(r"my_project-1\.0-py3-none-manylinux_2_\d+_x86_64\.whl", wheel.name)
    files = members(wheel)
    assert_mentions(
        files["my_project-1.0.dist-info/WHEEL"].decode(), wheel.stem.split("-", 2)[2], "Purelib: false"
    )
    assert files["mypkg/_C.so"].count(b"\x7fELF") == 1 and b"nv_fatbin" not in files["mypkg/_C.so"]
    assert stored(Bundle(files["mypkg/_ptx/k.ptxb"], "k")) == 5

    site = unpacked(wheel, tmp_path / "site")
    needed = subprocess.check_output(["readelf", "-d", site / "mypkg/_C.so"], text=True)
    assert not re.search("cuda|torch|python", " ".join(re.findall(r"\[(.*)\]", needed)))
    assert [run_stored(site, arch=arch) for arch in ("6.1", "8.0", "9.0")] == [500, 800, 860]


@needs_nvcc
@needs("auditwheel")
def test_auditwheel_agrees_with_the_tag(project):
    wheel = project.hook("build_wheel")
    shown = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", wheel], text=True)
    assert f'platform tag: "{wheel.stem.rpartition("-")[2]}"' in " ".join(shown.split())


@needs_nvcc
def test_an_sdist_elsewhere_builds_the_same_bytes(project, tmp_path, monkeypatch):
    with_extension(project, 'include = "third_party"\noptions = "-lineinfo"')
    hidden = (
        "#include <cassert>\n#include <cuda/std/span>\nnamespace { __global__ void k(int* p) { assert(p); } }"
    )
    project.write({"csrc/value.h": None, "third_party/value.h": f"#define VALUE 3\n{hidden}"})
    first = project.hook("build_wheel").read_bytes()
    with tarfile.open(project.hook("build_sdist")) as archive:
        archive.extractall(tmp_path / "else where", filter="data")
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(tmp_path / "empty"))
    assert call_hook(next((tmp_path / "else where").iterdir()), "build_wheel").read_bytes() == first


@needs_nvcc
def test_only_what_changed_is_compiled_again(project, tmp_path, capfd):
    def compiled():
        capfd.readouterr()
        value = run_stored(unpacked(project.hook("build_wheel"), tmp_path / "site"))
        return value, sorted(re.findall(r"(?m)^compiled (\S+)", capfd.readouterr().err))

    project.write({"csrc/plain.c": "int class(void) { return 1; }\n"})
    compiled()
    assert compiled() == (7, [])
    project.write({"csrc/value.h": "#define VALUE 81\n"})
    assert compiled() == (81, ["csrc/k.cu", "csrc/k.cu"])
    project.write({"csrc/plain.c": "int class(void) { return 2; }\n"})
    assert compiled() == (81, ["csrc/plain.c"])


@needs_nvcc
def test_defines_and_options_reach_both_compilers(project, tmp_path):
    more = """
        defines = { PAIR = "Sum<1, 2>", TEXT = '"$a b"' }
        options = "-std=c++20 -Xcompiler=-ffast-math"
    """
    header = """
        template <int A, int B> struct Sum { static consteval int value() { return A + B; } };
        static_assert(__FAST_MATH__);
        #define VALUE PAIR::value() + sizeof TEXT
    """
    with_extension(project, more).write({"csrc/value.h": header})
    project.write({"csrc/host.cpp": '#include "value.h"\nstatic_assert(VALUE == 8);'})
    assert run_stored(unpacked(project.hook("build_wheel"), tmp_path / "site")) == 8


@needs_nvcc
@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("k.cu", STORING + 'extern "C" void f() { cudaFreeArray(0); }', ["cudaFreeArray", "runtime lacks"]),
        ("k.cu", STORING + 'int g(int);\nextern "C" void f() { g(1); }', ["g(int)", "none of its `sources`"]),
        ("k.cu", STORING + 'extern "C" { void cuMine(); void f() { cuMine(); } }', ["cuMine", "none of its"]),
        ("k.cu", "\n__global__ void k() { oops; }", ["csrc/k.cu of mypkg._C", "csrc/k.cu(2)", "oops"]),
        ("host.cpp", "#include <no_such_library/all.hpp>", ["csrc/host.cpp:1", "under `include`"]),
    ],
)
def test_what_is_missing_fails_the_build_by_name(project, name, text, words):
    assert_mentions(failure(project.write({f"csrc/{name}": text})), *words)


@needs_nvcc
def test_a_target_that_nvcc_dropped_is_left_out_if_the_source_needs_more(project, capfd):
    project.write({"csrc/value.h": "#define VALUE __dp4a(1, 2, 3)\n"})
    bundle = Bundle(
        members(project.hook("build_wheel", {"archs": "6.0 6.1"}))["mypkg/_ptx/mypkg._C.ptxb"], ""
    )
    assert list(map(str, bundle.targets)) == ["6.1"]
    assert_mentions(capfd.readouterr().err, "not shipped for 6.0", "__dp4a")
    assert "__dp4a" in failure(project, archs="6.0")


@needs_nvcc
@pytest.mark.parametrize("name", ["mypkg._C", "alone"])
def test_an_editable_install_is_refused_when_stale_until_it_is_rebuilt(project, tmp_path, name):
    with_extension(project, table=EXTENSION.replace("mypkg._C", name))
    site = unpacked(project.hook("build_editable"), tmp_path / "site")
    assert run_stored(site, name) == 7
    project.write({"csrc/value.h": "#define VALUE 81\n"})
    assert_mentions(run_stored(site, name), "stale", "csrc/value.h")
    subprocess.run([sys.executable, "-m", "ptxwheel_build", project.root], check=True)
    assert run_stored(site, name) == 81

    with tarfile.open(project.hook("build_sdist")) as archive:
        assert not [each for each in archive.getnames() if each.endswith((".so", ".ptxb"))]
    assert (
        run_stored(unpacked(project.hook("build_wheel", out=tmp_path / "out"), tmp_path / "whole"), name)
        == 81
    )


@needs_nvcc
def test_what_setup_py_built_in_place_would_hide_it(project):
    project.write({"src/mypkg/_C.cpython-311-x86_64-linux-gnu.so": b""})
    with pytest.raises(SystemExit, match=r"_C\.cpython-311.*Delete it"):
        project.hook("build_editable")


@needs_nvcc
def test_a_library_refuses_the_ptx_of_another_build(project, tmp_path):
    old = unpacked(project.hook("build_wheel"), tmp_path / "old")
    new = unpacked(
        project.write({"csrc/value.h": "#define VALUE 81\n"}).hook("build_wheel"), tmp_path / "new"
    )
    shutil.copy(old / "mypkg/_C.so", new / "mypkg")
    assert "different builds" in run_stored(new)


@needs_nvcc
@needs("hatchling")
def test_hatchling_builds_it_too(project, tmp_path):
    from hatchling import build

    more = '[tool.hatch.build.hooks.ptxwheel]\n[tool.hatch.build.targets.wheel]\npackages = ["src/mypkg"]\n'
    root = with_extension(project, more).root
    with contextlib.chdir(root):
        name = build.build_wheel(str(tmp_path))
    assert "py3-none-manylinux" in name
    assert run_stored(unpacked(tmp_path / name, tmp_path / "site")) == 7


@needs_nvcc
def test_a_fault_is_reported_in_the_terms_of_the_source(project, tmp_path):
    source = """\
        struct Job { int n; int* out; };
        template <int N> __global__ void fill(int value, int* out) { atomicAdd(out + N, value); }
        extern "C" __global__ void finish(Job job) { *job.out = job.n; }
        extern "C" int stored() {
          int* p;
          cudaMalloc(&p, 4);
          cudaMemset(p, 0, 4);
          fill<1><<<1, 1>>>(7, p);
          cudaFree(p);
          finish<<<1, 1>>>({7, p});
          return 0;
        }
    """
    site = unpacked(project.write({"csrc/k.cu": source}).hook("build_wheel"), tmp_path / "site")
    assert_mentions(
        run_stored(site),
        "KernelFault: fill<1>(int, int*), block",
        "at csrc/k.cu:2 (PTX line",
        "derives from out (argument 2). That is byte 4 of memory from cudaMalloc",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PTXWHEEL_CPU_SUPPRESS", "k.cu:2")
        message = run_stored(site)
    assert_mentions(
        message, "finish, block", "k.cu:3", "the pointer at byte 8 of job (argument 1)", "has been freed"
    )


@needs_nvcc
def test_an_undefined_result_is_reported_when_it_is_copied_to_the_host(project, tmp_path):
    source = """\
        __global__ void add(int* sums) { sums[0] = 7, sums[1] += 7; }
        extern "C" int stored() {
          int *sums, *copy, value = 0;
          cudaMalloc(&sums, 8), cudaMalloc(&copy, 8);
          add<<<1, 1>>>(sums);
          cudaMemcpy(copy, sums, 8, cudaMemcpyDeviceToDevice);
          cudaMemcpy(&value, copy + !!getenv("SECOND"), 4, cudaMemcpyDeviceToHost);
          return value;
        }
    """
    site = unpacked(project.write({"csrc/k.cu": source}).hook("build_wheel"), tmp_path / "site")
    assert run_stored(site) == 7
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECOND", "1")
        assert_mentions(run_stored(site), "KernelFault: add(int*)", "csrc/k.cu:1", "undefined value")
