"""The paths that need a driver, through the real cuda-bindings and the fake libcuda."""

import os

import pytest

import ptxwheel
from ptxwheel import driver, load_kernel
from tests.support import toys
from tests.support.fake_driver import FakeDriver, inside, on_fake_driver
from tests.support.loading import BINDINGS_MAJOR, files_in, load, needs_cuda_12
from tests.support.processes import WatchedPtxas, load_afresh, load_at_once


@pytest.fixture
def fake(tmp_path):
    return FakeDriver(tmp_path, devices=["9.0"])


def load_on(fake, module="store"):
    return load_afresh(module, arch=None, env=fake.environ())


def images_loaded(fake):
    return [call["kind"] for call in fake.calls("cuModuleLoadDataEx")]


def test_the_drivers_linker_serves_first_and_once(fake):
    first, second = load_on(fake), load_on(fake)
    assert (first.origin, first.assembler, second.origin) == ("jit", "culink", "cache")
    assert first.digest == second.digest
    assert len(fake.calls("cuLinkAddData")) == 1
    assert "cuda.bindings.nvjitlink" not in first.imported


def test_ranks_that_start_at_once_link_once(fake):
    results = load_at_once(4, arch=None, env=fake.environ())
    assert sorted(result.origin for result in results) == ["cache", "cache", "cache", "jit"]
    assert len(fake.calls("cuLinkAddData")) == 1


def test_a_cache_baked_with_no_gpu_hits_on_one(fake):
    baked = [load(name, "9.0") for name in ("store", "hopper")]
    fake.version = "13.0" if BINDINGS_MAJOR == 13 else "12.0"
    assert [load_on(fake, module.info.name).origin for module in baked] == ["cache", "cache"]


def test_a_whole_program_module_goes_to_ptxas_and_is_cached(fake):
    assert load_on(fake, "hopper").assembler == "ptxas"
    assert load_on(fake, "hopper").origin == "cache"
    assert fake.calls("cuLinkCreate") == []


def test_with_no_ptxas_it_goes_to_the_driver_as_ptx(fake, no_ptxas, cache):
    result = load_on(fake, "hopper")
    assert (result.origin, result.digest, result.warnings) == ("driver", None, [])
    assert (images_loaded(fake), fake.calls("cuLinkCreate"), files_in(cache)) == (["ptx"], [], [])


def test_the_forced_driver_passes_the_cache_by(fake, monkeypatch):
    load(arch="9.0")
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "driver")
    assert load_on(fake).origin == "driver"


@pytest.mark.parametrize("fault", ["jit_disabled", "jit_missing"])
def test_without_the_drivers_jit_another_assembler_or_the_cache_serves(fake, fault):
    setattr(fake, fault, True)
    assert load_on(fake).assembler == "nvjitlink"
    assert load_on(fake).origin == "cache"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("jit_disabled", "CUDA_DISABLE_PTX_JIT"), ("jit_missing", "libnvidia-ptxjitcompiler")],
)
def test_with_nothing_else_the_error_names_the_cause(fake, no_nvjitlink, no_ptxas, fault, cause):
    setattr(fake, fault, True)
    error = load_on(fake).error
    assert error.startswith("AssemblyError") and cause in error and "cu12 or cu13 extra" in error


@needs_cuda_12
def test_ptx_that_is_too_new_for_the_driver_goes_to_a_newer_assembler(fake, site):
    toys.install(site, [toys.module("store", toys.storing(1), ptx_version=(8, 8))])
    fake.version = "12.2"
    assert load_on(fake).assembler == "nvjitlink"


@needs_cuda_12
def test_a_cuda_13_assembler_is_passed_over_under_a_cuda_12_driver(fake, tmp_path, monkeypatch):
    newer = WatchedPtxas(tmp_path / "newer", release="13.0")
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(newer.path))
    fake.version = "12.8"
    assert load_on(fake, "hopper").origin == "driver"
    assert newer.assemblies == 0


@needs_cuda_12
def test_an_entry_from_cuda_13_is_kept_from_a_cuda_12_driver(fake, tmp_path, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(WatchedPtxas(tmp_path / "newer", release="13.0").path))
    load("hopper", "9.0")
    monkeypatch.delenv("PTXWHEEL_PTXAS")
    fake.version = "12.8"
    assert [load_on(fake, "hopper").origin for _ in range(2)] == ["jit", "cache"]
    assert images_loaded(fake) == ["cubin", "cubin"]


@pytest.mark.skipif(BINDINGS_MAJOR < 13, reason="needs cuda-bindings 13")
def test_a_cuda_12_driver_is_told_to_use_the_cu12_extra(fake):
    fake.version = "12.8"
    assert "ptxwheel[cu12]" in load_on(fake).error


def test_a_cached_cubin_that_the_driver_refuses_is_a_miss(fake):
    load(arch="9.0")
    fake.refused_cubins = 1
    assert load_on(fake).origin == "jit"
    fake.refused_cubins = 0
    assert load_on(fake).assembler == "culink"


def test_a_new_cubin_that_the_driver_refuses_is_not_stored(fake, cache):
    fake.refused_cubins = 100
    assert load_on(fake).origin == "driver"
    assert files_in(cache) == []


def test_the_driver_never_sees_a_damaged_entry(fake, cache):
    load(arch="9.0")
    (entry,) = files_in(cache)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert load_on(fake).origin == "jit"
    names = [call["name"] for call in fake.calls("cuLinkComplete", "cuModuleLoadDataEx")]
    assert names == ["cuLinkComplete", "cuModuleLoadDataEx"]


def test_lack_of_memory_is_not_blamed_on_the_cache(fake):
    load(arch="9.0")
    fake.fail = {"cuModuleLoadDataEx": 2}
    error = load_on(fake).error
    assert error.startswith("DriverError") and "CUDA_ERROR_OUT_OF_MEMORY" in error
    assert fake.calls("cuLinkCreate") == []


def test_with_no_gpu_the_error_says_what_to_do(fake):
    fake.devices = []
    for environment in (fake.environ(), os.environ | {"CUDA_VISIBLE_DEVICES": ""}):
        error = load_afresh(arch=None, env=environment).error
        assert error.startswith("NoDeviceError")
        assert """load_kernel('toy', arch="9.0")""" in error and "ptxwheel doctor" in error


@on_fake_driver(devices=["8.6", "9.0", "7.0"])
def test_each_gpu_gets_its_own_target():
    inside.set_device(1)
    kernel = load_kernel("toy")
    assert (kernel.device, kernel.target) == (1, "9.0a")
    assert (kernel.on(0).target, load_kernel("toy", device="cuda:0").target) == ("8.0", "8.0")
    assert kernel.on("cuda:0") is kernel.on(0) and kernel.on(0).on(1) is kernel
    before = inside.current_context()
    kernel.on(0).warm()
    assert [call["device"] for call in inside.calls("cuModuleLoadDataEx")] == [0, 0]
    assert inside.current_context() == before
    with pytest.raises(ptxwheel.TargetError, match=r"7\.0"):
        kernel.on(2)
    with pytest.raises(ptxwheel.NoDeviceError, match="no GPU 3"):
        load_kernel("toy", device=3)


@on_fake_driver()
def test_calling_load_kernel_again_takes_no_more_of_the_gpu():
    assert [load_kernel("toy").module("store").origin for _ in range(3)] == ["jit", "cache", "cache"]
    assert len(inside.calls("cuModuleLoadDataEx")) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("assembler", ["culink", "nvjitlink", "ptxas", "driver"])
def test_each_assemblers_code_runs_on_a_gpu(site, monkeypatch, assembler):
    toys.install(site, targets="5.0")
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", assembler)
    for _ in ("assembled", "cached"):
        kernel = load_kernel("toy")
        memory = driver.Allocation(4, kernel.device, 0)
        driver.zero(memory.pointer, 4, kernel.device, 0)
        kernel.module("store", VALUE=42).function("put")(memory.pointer, grid=1, block=1)
        assert driver.read(memory.pointer, 4, kernel.device) == (42).to_bytes(4, "little")
