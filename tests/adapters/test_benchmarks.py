"""The GPU benchmarks' own code, at tiny sizes. Nothing here judges a speed."""

import json
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch", reason="the GPU benchmarks need torch")
pytest.importorskip("transformers", reason="the GPU benchmarks need transformers")
pytest.importorskip("matplotlib", reason="the GPU benchmarks need matplotlib")

import torch

from benchmarks.gpu import checking, decode, loading, masks, model, overhead, prefill, reader, report
from benchmarks.gpu.results import OURS, Row, Table
from benchmarks.gpu.rig import Rig
from ptxwheel.arrays import HostScope
from ptxwheel.arrays.torch_tensors import Torch
from tests.fake_driver import inside, on_fake_driver
from tests.launch.emulation import run_launches

TINY = {
    prefill: {"TOKENS": 32, "WIDTH": 512, "HEAD_SIZES": (256, 512), "LENGTHS": (16,)},
    decode: {
        "CASES": (decode.Case("a", 2, 4, 64, 4, 2, 64, 64), decode.Case("b", 1, 1, 32, 2, 1, 576, 512)),
        "ALL_BUFFERS_BYTES": 1,
        "LARGE_BYTES": 1,
    },
    masks: {"LENGTH": 80, "HEADS": 2, "HEAD_SIZE": 64},
    overhead: {
        "HEADS": 2,
        "KV_HEADS": 1,
        "HOST_CASES": ((3, 20),),
        "MEMORY_CASES": ((70, 512, 1, True), (1, 200, 2, False)),
        "REPEATS": 1,
    },
    model: {"SHAPE": dict(zip(model.SHAPE, (32, 64, 32, 1, 2, 1), strict=True)), "CONTEXTS": (9,)},
    loading: {
        "CASES": (loading.Case("decode", (1, 1, 2, 64), (1, 16, 1, 64)),),
        "FRESH_PROCESSES": 1,
        "FIRST_CALL_PEERS": ("cuDNN", "FlashAttention-2"),
    },
}


class HostRig(Rig):
    """Everything but graphs, events, compilers and processes."""

    device = "cpu"

    def compile(self, function):
        return function

    def synchronize(self):
        pass

    def graphed(self, call):
        return call

    def seconds(self, calls):
        times = {}
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name] = time.perf_counter() - started
        return times

    def extra_bytes(self, call):
        allocate = HostScope.workspace
        with mock.patch.object(HostScope, "workspace", autospec=True, side_effect=allocate) as workspace:
            call()
        return sum(each.args[1] for each in workspace.call_args_list)

    def in_fresh_process(self, function, *arguments):
        return function(self, *arguments)


class SummingReader:
    __call__ = staticmethod(torch.sum)

    def check(self):
        pass


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    rig = HostRig(samples=1)
    rig.reader = SummingReader
    return rig


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("suite", "peers"),
    [
        (prefill, {"FlashAttention-2", "FlexAttention"}),
        (decode, {"matmul + softmax", "read only", "ptxwheel, paged"}),
        (masks, {"FlexAttention", "ptxwheel, raw mask"}),
        (overhead, set()),
        (model, {"PyTorch", "ptxwheel, first load"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_suite_checks_times_and_reports(rig, monkeypatch, tmp_path, suite, peers):
    for name, value in TINY[suite].items():
        monkeypatch.setattr(suite, name, value)
    tables = suite.run(rig)
    for row in (row for table in tables for row in table.rows):
        assert {OURS, *peers} <= row.values.keys(), row.absent
        assert not [reason for reason in row.absent.values() if "wrong result" in reason]
    if suite is overhead:
        assert tables[1].targets[0].met, "memory is counted, not timed"

    report.write(tmp_path, {"GPU": "none"}, tables)
    saved = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert saved[0]["rows"][0]["values"] == tables[0].rows[0].values
    assert f"| {tables[0].rows[0].case} |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@on_fake_driver()
def test_the_suites_that_load_code():
    inside.set_device(0)
    torch._C._cuda_getCurrentRawStream, Torch.device = lambda device: 0, lambda *_: 0
    seen = inside.watch_launches()
    reader.Reader(0, "cpu")(torch.zeros(5000))
    assert (seen[0].grid, seen[0].unpack("QQQ")[1]) == ((2, 1, 1), 1249)

    run_launches(loading.AheadOfTime)
    vars(loading).update(TINY[loading])
    speed, first = loading.run(HostRig(samples=1))
    assemblers = {f"{OURS} by {name}" for name in ("ptxas", "driver", "culink", "nvjitlink")}
    assert speed.rows[0].values.keys() == {OURS, loading.AHEAD, *assemblers}
    assert loading.OVER_SLOWEST in first.rows[0].ratios
    assert ("FlashAttention-2" in first.rows[0].values, list(first.rows[0].absent)) == (True, ["cuDNN"])


def test_a_wrong_result_is_never_timed(rig):
    q, k, v = rig.random(3, 1, 300, 1, 64)
    expected, row = checking.Expected(q, k, v, masks.causal), Row("case")
    out = rig.kernel()(q, k, v, causal=True)
    assert checking.admit(row, OURS, lambda: out, expected)
    out[0, -1] *= 1.1
    assert not checking.admit(row, "a peer", lambda: out, expected)
    assert "wrong result" in row.absent["a peer"]
    with pytest.raises(checking.WrongResultError):
        checking.admit(row, OURS, lambda: out, expected)


def test_targets():
    table = Table("", "", [Row("a", ratios={"r": 0.5, "s": 2.0}), Row("b", ratios={"r": 8.0})])
    table.require("r", least=1.0, mean=True)
    table.require("r", least=1.0)
    table.require("r", most=8.0)
    table.require("s", least=1.0)
    outcomes = [(target.measured, target.met) for target in table.targets]
    assert outcomes == [(pytest.approx(2.0), True), (0.5, False), (8.0, True), (None, False)]


def test_with_no_gpu_the_command_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-m", "benchmarks.gpu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "need an NVIDIA GPU" in done.stderr
