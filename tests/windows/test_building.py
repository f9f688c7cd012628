"""Builds on Windows. CI also runs tests/backend/test_rebuilding.py there."""

import locale
import os
import shutil
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import ptxwheel_build
from ptxwheel.bundle import read_bundle, read_wheel
from ptxwheel.bundle.staleness import check_fresh
from ptxwheel_build.compile.nvrtc import Nvrtc
from tests.support import portable_project as portable
from tests.support.commands import run, tool
from tests.support.projects import Sample, members, stored, storing


def test_each_edit_target_and_project_gets_its_own_code(sample, tmp_path):
    sample.kernel('#include "n.h"\n' + storing("N + __CUDA_ARCH__"))
    for value in (1, 2):
        bundle = sample.write({"kernels/k/n.h": f"#define N {value}"}).bundle(archs="8.0;9.0")
        assert [stored(bundle, target=target) for target in ("8.0", "9.0")] == [800 + value, 900 + value]
    assert stored(sample.kernel(storing(3)).bundle()) == 3
    assert stored(Sample(tmp_path / "other").kernel(storing(4)).bundle()) == 4


def test_wrong_code_that_0_1_0_left_in_the_build_cache_is_not_used(sample):
    options = "-frandom-seed=ptxwheel", "--pre-include=ptxwheel/prelude.h", "-Xcudafe=--extended-lambda"

    class Poisoning(Nvrtc):
        def __init__(self):
            super().__init__()
            self.identity = repr(("12.9.86 12.9.86 12.9.79 12.9.27", options))

        def compile(self, request, appendix):
            output = super().compile(request, appendix)
            return output._replace(ptx=output.ptx.replace("12345", "666"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ptxwheel_build.compile.pipeline.Nvrtc", Poisoning)
        assert stored(sample.kernel(storing(12345)).bundle()) == 666
    assert stored(sample.bundle()) == 12345


def test_long_and_int64_t_have_64_bits(sample, on_cpu):
    source = """
        #include <cstdint>
        __global__ void k(int64_t* p, long x) { p[0] = min(p[1], x); p[1] = labs(-x); }
    """
    values = np.array([0, 2**40 + 5], np.int64)
    on_cpu(sample.kernel(source).bundle(), "k")(values, 2**41, grid=1, block=1)
    assert values.tolist() == [2**40 + 5, 2**41]


def test_new_and_delete_take_a_64_bit_size(sample):
    source = """
        struct alignas(64) Wide { int x; __device__ ~Wide() { x = 0; } };
        __global__ void k(int** a, Wide** b, size_t n) {
          delete a[0]; delete b[0]; delete[] b[1];
          a[0] = new int[n]; b[0] = new Wide; b[1] = new Wide[n];
        }
    """
    # A function of 32 bits would be called through a pointer, with a prototype of 64.
    assert ".callprototype" not in sample.kernel(source).bundle().ptx("8.0", "k")


def _contents(archive):
    if archive.suffix == ".whl":
        return members(archive)
    with tarfile.open(archive) as sdist:
        return {info.name: sdist.extractfile(info).read() for info in sdist}


def _all_ptx(wheel):
    return [
        b.ptx(target, name)
        for b in read_wheel(wheel)
        for target in b.ptx_targets
        for name in b.modules(target)
    ]


def test_the_wheel_and_the_sdist_are_the_same_as_from_linux(tmp_path, build_cache):
    if not (from_linux := os.environ.get("PTXWHEEL_TEST_FROM_LINUX")):
        pytest.skip(
            "needs PTXWHEEL_TEST_FROM_LINUX, the folder that tests.support.portable_project wrote on Linux"
        )
    wheel, sdist = portable.build(tmp_path / "project", tmp_path / "out")
    for ours, theirs in zip(_all_ptx(wheel), _all_ptx(Path(from_linux, wheel.name)), strict=True):
        assert ours.split("\n") == theirs.split("\n")
    for archive in (wheel, sdist):
        assert _contents(archive) == _contents(Path(from_linux, archive.name))
        assert archive.read_bytes() == Path(from_linux, archive.name).read_bytes()


def test_pip_builds_with_everything_under_the_users_folder(home):
    tools = home / "tools"
    for name in ("nvrtc", "nvcc", "runtime", "cccl"):
        for file in metadata.files(f"nvidia-cuda-{name}-cu12"):
            if file.locate().exists() and file.suffix != ".pyc" and ".alt." not in file.name:
                (tools / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.locate(), tools / file)
    shutil.copytree(Path(ptxwheel_build.__file__).parent, tools / "ptxwheel_build")
    source = '#include <cuda_fp16.h>\n#include <cstdint>\n#include "größe/缓存.h"\n' + storing(
        "N * sizeof(half)"
    )
    project = Sample(home / "project").kernel(source).write({"kernels/k/größe/缓存.h": "#define N 21"})
    tool("pip", "wheel", "--no-build-isolation", "--no-deps", "-w", home, project.root, PYTHONPATH=tools)
    assert stored(read_wheel(next(home.glob("*.whl")))[0]) == 42
    assert list((home / "Temp").iterdir()) == []


def test_an_error_names_the_file_as_its_author_does(sample):
    sample.kernel('#include "größe/缓存.h"').write({"kernels/k/größe/缓存.h": "\nnonsense;"})
    assert "kernels/k/größe/缓存.h(2): error" in sample.error()


def test_racing_builds_share_one_cache(sample, tmp_path):
    command = [sys.executable, "-m", "ptxwheel_build", sample.kernel(storing(5)).root, "--output"]
    builds = [subprocess.Popen([*command, tmp_path / name], stderr=subprocess.PIPE) for name in "abcd"]
    for name, build in zip("abcd", builds, strict=True):
        assert b"warning" not in build.communicate()[1]
        assert stored(read_bundle(tmp_path / name / "mypkg/_ptx/k.ptxb")) == 5
    assert "0 compiled, 1 from the build cache" in run(*command, tmp_path / "e")


def test_a_folder_named_like_a_header_leaves_an_editable_install_fresh(sample):
    sample.kernel('#include "array"\n' + storing(1)).write({"kernels/k/array/notes.txt": ""})
    tool("ptxwheel_build", sample.root)
    check_fresh(read_bundle(sample.root / "src/mypkg/_ptx/k.ptxb"))


@pytest.mark.skipif(
    sys.version_info >= (3, 12, 4) or locale.getencoding() != "cp1252",
    reason="needs Python before 3.12.4, on code page 1252",
)
def test_an_editable_install_that_python_could_not_find_is_refused(home):
    with pytest.raises(SystemExit, match=r"code page.*Python 3\.12\.4"):
        Sample(home / "project").kernel().hook("build_editable")
