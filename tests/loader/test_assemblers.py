"""Which assembler serves, with no GPU."""

import os
import sys

import pytest

import ptxwheel
from ptxwheel.assemblers import ptxas as ptxas_module
from tests.support import toys
from tests.support.cubins import architecture, hopper_code
from tests.support.fake_driver import find_ptxas
from tests.support.loading import BINDINGS_MAJOR, files_in, load, needs_cuda_12, warnings_in
from tests.support.processes import WatchedPtxas, load_afresh


def use_ptxas(monkeypatch, *programs):
    monkeypatch.setenv("PTXWHEEL_PTXAS", os.pathsep.join(map(str, programs)))


def test_without_nvjitlink_ptxas_serves(no_nvjitlink):
    result = load_afresh()
    assert (result.origin, result.assembler, result.warnings) == ("jit", "ptxas", [])


def test_absent_old_and_broken_programs_are_passed_over(tmp_path, monkeypatch, ptxas):
    old = WatchedPtxas(tmp_path / "old", release="12.0")
    (tmp_path / "garbage").write_bytes(b"\0\1\2")
    (tmp_path / "garbage").chmod(0o755)
    use_ptxas(monkeypatch, tmp_path / "absent", old.path, tmp_path / "garbage", "/bin/true", ptxas.path)
    assert architecture(load(arch="12.0").cubin) == 120
    assert (old.assemblies, ptxas.assemblies) == (0, 1)


@pytest.mark.parametrize("failure", ["kill -9 $$", "exit 0"])
def test_a_program_that_dies_or_writes_nothing_is_passed_over(tmp_path, monkeypatch, ptxas, failure):
    faulty = tmp_path / "faulty"
    faulty.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo release 12.9 && exit\n{failure}\n')
    faulty.chmod(0o755)
    use_ptxas(monkeypatch, faulty, ptxas.path)
    assert architecture(load().cubin) == 80


@needs_cuda_12
def test_cuda_13_is_passed_over_below_7_5(tmp_path, monkeypatch, site, ptxas):
    toys.install(site, targets="7.0")
    newer = WatchedPtxas(tmp_path / "newer", release="13.0")
    use_ptxas(monkeypatch, newer.path, ptxas.path)
    assert architecture(load(arch="7.0").cubin) == 70
    assert newer.assemblies == 0


@pytest.mark.skipif(BINDINGS_MAJOR < 13, reason="needs cuda-bindings 13 and its assemblers")
def test_the_real_cuda_13_tools_say_what_an_old_gpu_needs(site, monkeypatch):
    toys.install(site, targets="7.0")
    use_ptxas(monkeypatch, find_ptxas())
    with pytest.raises(ptxwheel.AssemblyError, match=r"(?s)nvjitlink: .*lacks sm_70.*cu12 extra.*lacks"):
        load(arch="7.0")


def test_if_none_serves_one_error_gives_each_reason(tmp_path, monkeypatch, no_nvjitlink, cache):
    old = WatchedPtxas(tmp_path / "old", release="12.0")
    use_ptxas(monkeypatch, old.path)
    heading, culink, nvjitlink, ptxas, driver, _ = load_afresh(arch="12.0").error.splitlines()
    assert heading == "AssemblyError: No assembler can load toy/store(VALUE=7) for sm_120:"
    assert (culink, driver) == ("- culink: it needs a GPU", "- driver: it needs a GPU")
    assert "no nvJitLink" in nvjitlink and "cu12 or cu13 extra" in nvjitlink
    assert "from CUDA 12.0" in ptxas and "needs 12.8" in ptxas
    assert files_in(cache) == []


def test_with_no_ptxas_the_error_names_its_package(monkeypatch):
    monkeypatch.setattr(ptxas_module, "_likely_paths", lambda: iter(()))
    with pytest.raises(ptxwheel.AssemblyError, match=r"none was found.*pip install .*nvidia-cuda-nvcc-cu12"):
        load("hopper", "9.0")


def test_bad_ptx_fails_with_each_assemblers_log(site, cache):
    toys.install(site, [toys.module("store", toys.storing("nonsense"))])
    with pytest.raises(ptxwheel.AssemblyError, match=r"(?s)- nvjitlink: .*nonsense.*- ptxas .*nonsense"):
        load()
    assert files_in(cache) == []


@pytest.mark.parametrize("assembler", ["nvjitlink", "ptxas"])
def test_a_modules_options_reach_the_assembler_and_the_key(site, monkeypatch, assembler):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", assembler)
    toys.install(site, [toys.module("store", toys.storing(1))])
    optimised = load()
    toys.install(site, [toys.module("store", toys.storing(1), assembler_options=("-O0",))])
    assert load().cubin != optimised.cubin


def test_another_assemblers_entry_is_a_miss_only_when_one_is_forced(monkeypatch):
    assert load().origin == "jit"
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "ptxas")
    assert [load().origin, load().origin] == ["jit", "cache"]
    monkeypatch.delenv("PTXWHEEL_ASSEMBLER")
    assert load().origin == "cache"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("culink", "(?s)PTXWHEEL_ASSEMBLER=culink cannot.*needs a GPU"),
        ("gcc", "culink, nvjitlink, ptxas, driver"),
    ],
)
def test_a_forced_assembler_is_never_replaced(monkeypatch, name, message):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", name)
    with pytest.raises(ptxwheel.Error, match=message):
        load()


def test_a_setmaxnreg_module_cached_by_a_linker_is_not_used_normally(monkeypatch, caplog):
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "nvjitlink")
    assert hopper_code(load("hopper", "9.0").cubin).setmaxnreg == 0
    assert "will be slow" in warnings_in(caplog)[0]
    monkeypatch.delenv("PTXWHEEL_ASSEMBLER")
    normal = load("hopper", "9.0")
    assert (normal.origin, hopper_code(normal.cubin).setmaxnreg) == ("jit", 1)
    assert load("hopper", "9.0").cubin == normal.cubin


def test_ptxas_is_looked_for_in_wheels_then_triton_then_toolkits(tmp_path, monkeypatch):
    places = ["nvidia/cuda_nvcc/bin", "nvidia/cu13/bin", "triton/backends/nvidia/bin", "home/bin", "on_path"]
    programs = [str(WatchedPtxas(tmp_path / place).path) for place in places]
    WatchedPtxas(tmp_path / "working")
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path)])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.pathsep.join([".", str(tmp_path / "on_path"), str(tmp_path / "home/bin")]))
    found = [each.path for each in ptxas_module.find_ptxas()]
    assert [path for path in found if path.startswith(str(tmp_path))] == programs == found[:5]


def test_ptxas_works_through_temporary_files_too(tmp_path, monkeypatch, ptxas):
    """The way of systems without memfd, such as Windows."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    (tmp_path / "scratch é").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch é"))
    assert architecture(load().cubin) == 80
    assert list((tmp_path / "scratch é").iterdir()) == []
