"""`load_kernel` and `Kernel`, with no GPU."""

import copy
import logging
import pickle
import resource
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import ptxwheel
from ptxwheel import load_kernel
from ptxwheel.bundle import reader
from tests.support import toys
from tests.support.cubins import architecture
from tests.support.loading import files_in, load


@pytest.mark.parametrize(
    ("device", "target"),
    [("7.5", "7.5"), ("8.9", "8.0"), ("9.0", "9.0a"), ("12.0", "10.0"), ("13.0", "10.0"), ("sm_90a", "9.0a")],
)
def test_the_highest_target_that_runs_is_chosen(device, target):
    assert load_kernel("toy", arch=device).target == target


def test_an_object_that_holds_a_kernel_can_be_copied_and_pickled():
    kernel = load_kernel("toy", arch="8.9")
    module = kernel.module("store")
    held = [kernel, module, module.function(next(iter(module.info.functions)))]
    assert copy.deepcopy(held) == held
    restored = pickle.loads(pickle.dumps(kernel))
    assert (restored.name, restored.arch, restored.target) == ("toy", kernel.arch, "8.0")
    assert restored.module("store").cubin == module.cubin


def test_a_device_older_than_every_target_gets_the_list():
    with pytest.raises(ptxwheel.TargetError, match=r"7\.0.*7\.5, 8\.0, 9\.0a, 10\.0"):
        load_kernel("toy", arch="7.0")


@pytest.mark.parametrize(("device", "machine"), [("8.9", 89), ("9.0", 90), ("10.3", 103), ("12.0", 120)])
def test_code_is_assembled_for_the_exact_device(device, machine):
    assert architecture(load(arch=device).cubin) == machine


def test_a_cache_warmed_for_8_0_is_not_used_on_8_7():
    load(arch="8.0")
    jetson = load(arch="8.7")
    assert (jetson.origin, architecture(jetson.cubin)) == ("jit", 87)


def test_the_forced_target_is_read_at_each_load(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_TARGET", "8.0")
    forced = load_kernel("toy", arch="9.0")
    monkeypatch.delenv("PTXWHEEL_TARGET")
    assert (forced.target, forced.modules) == ("8.0", ("store", "other"))
    assert architecture(forced.module("store").cubin) == 90
    assert load_kernel("toy", arch="9.0").modules == ("store", "other", "hopper")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("10.0", r"does not run on compute capability 9\.0.*7\.5, 8\.0, 9\.0a"),
        ("8.6", "is not among the targets"),
        ("hopper!", "PTXWHEEL_TARGET: .*not a target"),
    ],
)
def test_a_wrong_forced_target_is_named(monkeypatch, value, message):
    monkeypatch.setenv("PTXWHEEL_TARGET", value)
    with pytest.raises(ptxwheel.TargetError, match=message):
        load_kernel("toy", arch="9.0")


def test_only_the_module_asked_for_is_assembled(cache):
    kernel = load_kernel("toy", arch="8.0")
    assert ".entry put" in kernel.ptx("other")
    assert not cache.exists()
    assert kernel.module("other") is kernel.module("other")
    assert [path.name.split("-")[0] for path in files_in(cache)] == ["other"]


def test_constants_reach_the_code_and_the_key():
    kernel = load_kernel("toy", arch="8.0")
    assert "%value, 7;" in kernel.ptx("store")
    assert "%value, -5;" in kernel.ptx("store", VALUE=-5)
    assert kernel.module("store") is kernel.module("store", VALUE=7)
    changed = load(VALUE=0x12345678)
    assert changed.origin == "jit"
    assert struct.pack("<I", 0x12345678) in changed.cubin


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: load_kernel("tyo", arch="8.0"), LookupError, "Found: .*toy"),
        (lambda: load_kernel("toy", arch="8.0", device=0), ValueError, "not both"),
        (lambda: load_kernel("toy", arch="H100"), ValueError, "'H100' is not a target"),
        (lambda: load_kernel("toy", device="tpu"), ValueError, "device must be"),
        (lambda: load_kernel("toy", device=-1), ValueError, "device must be"),
        (lambda: load_kernel("toy", device=True), TypeError, "device must be"),
        (lambda: load_kernel("toy", device=0.0), TypeError, "device must be"),
        (lambda: load("hopper"), ValueError, "Choose from: 'store', 'other'"),
        (lambda: load(None), TypeError, "name is a str"),
        (lambda: load(VALVE=1), ValueError, "Its constants: VALUE"),
        (lambda: load(VALUE=1.5), TypeError, "takes an int"),
        (lambda: load(VALUE=2**31), ValueError, "32-bit"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, ptxwheel.Error)


def test_loads_are_logged_with_origin_and_time(caplog):
    caplog.set_level(logging.INFO, "ptxwheel")
    load(), load()
    assert [(each.kernel, each.kernel_module, each.origin) for each in caplog.records] == [
        ("toy", "store", "jit"),
        ("toy", "store", "cache"),
    ]
    assert all(each.seconds > 0 for each in caplog.records)
    assert "toy/store(VALUE=7) for sm_80: origin cache, assembler nvjitlink" in caplog.text


@pytest.mark.parametrize("one_kernel", [True, False])
def test_threads_assemble_a_module_once(ptxas, one_kernel):
    kernel = load_kernel("toy", arch="8.0")
    with ThreadPoolExecutor(8) as pool:
        modules = list(pool.map(lambda _: kernel.module("store") if one_kernel else load(), range(8)))
    assert len({module.cubin for module in modules}) == 1
    assert ptxas.assemblies == 1


class Interface(ptxwheel.Kernel):
    pass


def test_the_interface_class_is_used(site):
    toys.install(site, interface=f"{__name__}:Interface")
    assert type(load_kernel("toy", arch="8.0")) is Interface


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        ("nowhere:Class", "cannot be imported"),
        ("json:Class", "cannot be imported"),
        ("json:load", "subclass"),
    ],
)
def test_a_wrong_interface_is_named(site, interface, message):
    toys.install(site, interface=interface)
    with pytest.raises(ptxwheel.BundleError, match=f"{interface}.*{message}"):
        load_kernel("toy", arch="8.0")


def _bomb(_):
    index = zlib.compress(bytes(reader.MAX_MANIFEST_BYTES + 1), 1)
    return reader.HEADER.pack(reader.MAGIC, 1, len(index), reader.HEADER.size + len(index)) + index


def _with_damaged_ptx(data):
    at = data.index(b"\xfd7zXZ") + 60
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-1], "damaged"),
        (_with_damaged_ptx, "damaged"),
        (lambda data: data[:8] + struct.pack("<I", 99) + data[12:], "format 99.*Upgrade"),
        (_bomb, "too large"),
    ],
)
def test_a_bad_bundle_is_refused_by_name(site, cache, damage, message):
    path = toys.install(site)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ptxwheel.BundleError, match=rf"toy\.ptxb.*{message}"):
        load()
    assert files_in(cache) == []


def test_running_out_of_file_descriptors_is_not_a_missing_kernel():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(ptxwheel.BundleError) as caught:
            load_kernel("toy", arch="8.0")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    caught.match("Too many open files.*ulimit")


def test_a_folder_that_cannot_be_listed_is_named(site):
    bundles = site / "toys" / "_ptx"
    bundles.rename(site / "moved")
    bundles.symlink_to(bundles)
    with pytest.raises(ptxwheel.KernelNotFoundError, match=f"Cannot read {bundles}: Too many levels"):
        load_kernel("toy", arch="8.0")


def test_a_wheel_with_a_forbidden_assembler_option_never_reaches_the_cache(site, cache):
    toys.install(site, [toys.module("store", toys.storing(1), assembler_options=("-arch=sm_90",))])
    with pytest.raises(ptxwheel.BundleError, match="-arch=sm_90"):
        load()
    assert not cache.exists()
