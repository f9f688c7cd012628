"""doctor, warm, selftest and tune on a Vulkan device."""

import json

import pytest

from ptxwheel.cli import main
from tests.support.attention_inputs import ints, qkv
from tests.support.on_vulkan import adapter, device_name, vulkan_attention
from tests.support.reference import check

pytestmark = pytest.mark.vulkan


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path))

    def run(line, status=0):
        assert main([*line.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def test_doctor_needs_no_nvidia_gpu_if_vulkan_is_chosen(command, monkeypatch, capsys):
    monkeypatch.setenv("PTXWHEEL_DEVICE", device_name())
    report = command("doctor")["vulkan"]
    assert report["default"] == device_name() and report["devices"][adapter().index]["reason"] == ""
    assert main(["doctor"]) == 0 and f"{device_name()}: {adapter().name}" in capsys.readouterr().out

    monkeypatch.setenv("PTXWHEEL_DEVICE", "vulkan:99")
    assert any("There is no vulkan:99" in each["message"] for each in command("doctor", 1)["problems"])


def test_after_warm_no_call_compiles(command, monkeypatch, tmp_path):
    report = command(f"warm fattn --device {device_name()} --set dtype=float16 --set head_size=64")
    assert all(each["cached"] for each in report["modules"])
    before, attention = set(tmp_path.rglob("*.ptxcubin")), vulkan_attention(monkeypatch)
    for queries in (1, 2, 3, 7, 12, 30, 200):
        check(attention, *qkv(1, queries, 600), causal=True, kv_lengths=ints(500))
    assert set(tmp_path.rglob("*.ptxcubin")) == before


@pytest.mark.slow
def test_selftest(command):
    report = command(f"selftest --quick --device {device_name()}")
    outcomes = {each["family"]: each["outcome"] for each in report["families"]}
    assert outcomes.pop("matrix") in ("passed", "skipped") and set(outcomes.values()) == {"passed"}
    assert outcomes.keys() == {"decode", "prefill", "merge", "append", "prepare_mask", "quantised"}
    assert all(load["origin"] == "cache" for each in report["families"] for load in each["cached_loads"])


def test_later_calls_use_what_tune_found(command, monkeypatch):
    model = "dtype=float16 head_size=64 heads=4 kv_heads=2 batch=1 queries=1 context=512 prefill=64"
    report = command(f"tune --device {device_name()} " + " ".join(f"--set {each}" for each in model.split()))
    attention = vulkan_attention(monkeypatch)
    assert report["unit"] == "µs" and report["shapes"]
    for shape in report["shapes"]:
        assert shape["tried"] > 1 and not shape["wrong"]
        check(attention, *qkv(1, shape["queries"], shape["keys"], 4, 2), causal=shape["causal"])
        plan, best = attention.plans[-1], shape["best"]
        assert (plan.tile.module, plan.tile.rows, plan.schedule.splits) == (
            best["module"],
            best["rows"],
            best["splits"],
        )
