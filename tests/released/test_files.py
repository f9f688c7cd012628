"""Bundles, cache entries and pickles, byte for byte as commits 1bb6659 and 5124223 wrote them."""

import json
import pickle
import pickletools
import zlib
from pathlib import Path

import pytest

from ptxwheel import Kernel, load_kernel


@pytest.fixture(autouse=True, params=["bundle_1", "bundle_2"])
def written(request, tmp_path, monkeypatch):
    for name, lines in json.loads(Path(__file__).with_name(f"{request.param}.json").read_text()).items():
        path = tmp_path / name
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(0o600)
        path.write_bytes(zlib.decompress(bytes.fromhex("".join(lines))))
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("ASSEMBLER", "CACHE_PATH", "DEVICE", "TARGET"):
        monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)
    return tmp_path


def test_the_bundle_opens_whole_and_assembles():
    kernel = load_kernel("toy", arch="8.6")
    assert (kernel.name, kernel.target, kernel.modules, kernel.device) == (
        "toy",
        "8.0",
        ("store", "other"),
        None,
    )
    bundle = kernel.bundle
    assert (bundle.kernel, bundle.package, bundle.distribution, bundle.release) == (
        "toy",
        "toys",
        "toys",
        "1.0",
    )
    assert ", 7;" in kernel.ptx("store") and ", -3;" in kernel.ptx("store", VALUE=-3)
    module = kernel.module("other")
    assert (module.origin, module.cubin[:4], module.info.name) == ("jit", b"\x7fELF", "other")
    function = module.function("put")
    assert (function.name, function.parameter_bytes) == ("put", 8)
    assert [tuple(each) for each in function.info.parameters] == [("integer", 8, 8, 0)]


def test_a_bundle_finds_the_attention_interface_that_it_names():
    kernel = load_kernel("attention", arch="8.0")
    assert type(kernel).__name__ == "FlashAttention" and callable(kernel)


@pytest.mark.parametrize("as_layer", [False, True])
def test_the_cache_entry_is_a_hit(written, monkeypatch, as_layer):
    if as_layer:
        monkeypatch.setenv("PTXWHEEL_CACHE_PATH", str(written / "cache"))
        monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(written / "own"))
    (entry,) = (written / "cache").glob("*/other-*")
    module = load_kernel("toy", arch="8.0").module("other")
    assert module.origin == "cache" and entry.read_bytes().endswith(module.cubin)


def test_an_entry_from_which_live_code_may_have_been_cut_is_a_miss(written):
    (entry,) = (written / "cache").glob("*/store-*")
    assert load_kernel("toy", arch="8.0").module("store", VALUE=42).origin == "jit" and entry.exists()


def test_the_pickle_loads(written):
    kernel = pickle.loads((written / "kernel.pickle").read_bytes())
    assert isinstance(kernel, Kernel) and (kernel.name, str(kernel.arch)) == ("toy", "8.0")


def test_a_pickle_of_a_devices_properties_loads():
    properties = pickle.loads(Path(__file__).with_name("device.pickle").read_bytes())
    assert properties == load_kernel("toy", arch="8.0").properties


def test_a_new_pickle_names_only_the_public_function():
    named = {argument for _, argument, _ in pickletools.genops(pickle.dumps(load_kernel("toy", arch="8.0")))}
    assert {name for name in named if str(name).startswith("ptxwheel")} == {"ptxwheel"}
