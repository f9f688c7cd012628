"""Pipelines in the cache. A driver need not survive a wrong one, so none may reach it."""

import ctypes
import json
import sys
from pathlib import Path

import pytest

from ptxwheel.cache import entry
from ptxwheel.vulkan import api
from tests.support.attention_inputs import qkv
from tests.support.commands import run
from tests.support.on_vulkan import adapter, vulkan_attention
from tests.support.reference import check

pytestmark = pytest.mark.vulkan
_RADV = next(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*.json"), None)


@pytest.fixture
def afresh(monkeypatch, tmp_path):
    """Loads a module on a newly opened device. It gives the origin, and what the driver was given."""
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path))
    given, create = [], api.Instance.create

    def spy(instance, name, *arguments):
        if name == "vkCreatePipelineCache":
            given.append(
                ctypes.string_at(arguments[1].pData, arguments[1].size) if arguments[1].size else b""
            )
        return create(instance, name, *arguments)

    def load(**changes):
        monkeypatch.setattr("ptxwheel.devices.vulkan._opened", {})
        return vulkan_attention(monkeypatch, **changes).module("merge").origin, given.pop()

    monkeypatch.setattr(api.Instance, "create", spy)
    return load


def stored(folder):
    (path,) = folder.rglob("merge-vulkan-*.ptxcubin")
    return path


def test_the_driver_gets_back_what_it_saved(afresh, monkeypatch):
    assert afresh() == ("jit", b"")
    origin, saved = afresh()
    assert origin == "cache" and adapter().cache_uuid in saved
    check(vulkan_attention(monkeypatch), *qkv(1, 1, 300), num_splits=2)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?"],
    ids=["empty", "cut", "altered"],
)
def test_a_damaged_entry_is_a_miss_that_heals(afresh, tmp_path, damage):
    afresh()
    stored(tmp_path).write_bytes(damage(stored(tmp_path).read_bytes()))
    assert afresh() == ("jit", b"")
    assert afresh()[0] == "cache"


def test_a_sound_entry_with_another_drivers_header(afresh, tmp_path):
    afresh()
    data = stored(tmp_path).read_bytes()
    key = data[44:76]
    own = entry.decode(key, data)
    foreign = own._replace(cubin=own.cubin.replace(adapter().cache_uuid, bytes(16)))
    stored(tmp_path).write_bytes(entry.encode(key, foreign))
    assert afresh() == ("cache", b"")


@pytest.mark.parametrize(
    "change",
    [{"device_id": 7}, {"vendor_id": 7}, {"driver_version": 27 << 22}, {"cache_uuid": bytes(16)}],
    ids=str,
)
def test_two_gpus_or_drivers_keep_their_own(afresh, change):
    afresh()
    assert afresh(**change) == ("jit", b"")
    assert [afresh()[0], afresh(**change)[0]] == ["cache", "cache"]


def test_a_cached_load_is_far_quicker_than_a_first_on_amds_compiler(tmp_path):
    if not _RADV:
        pytest.skip("needs AMD's driver, from the package mesa-vulkan-drivers")
    program = """if True:
        import json, time, ptxwheel
        fattn = ptxwheel.load_kernel("fattn", device="vulkan:0")
        started = time.process_time()
        module = fattn.module("prefill", ROWS=32, K_HEAD=128, V_HEAD=128)
        print(json.dumps([module.origin, time.process_time() - started]))
    """
    # This family has no hardware behind it, but its compiler is the real one.
    variables = {"VK_ICD_FILENAMES": _RADV, "RADV_FORCE_FAMILY": "gfx1100"}
    variables |= {"MESA_SHADER_CACHE_DISABLE": "true", "PTXWHEEL_CACHE_DIR": tmp_path}
    (first, slow), (second, quick) = (
        json.loads(run(sys.executable, "-c", program, **variables).splitlines()[-1]) for _ in range(2)
    )
    print(f"first load {slow * 1e3:.0f} ms, cached load {quick * 1e3:.1f} ms")
    assert (first, second) == ("jit", "cache") and quick * 4 < slow
