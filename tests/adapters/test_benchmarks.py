"""The GPU benchmarks' own code, at tiny sizes. Nothing here judges a speed."""

import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch", reason="the GPU benchmarks need torch")
pytest.importorskip("transformers", reason="the GPU benchmarks need transformers")

import torch

from benchmarks.gpu import (
    checking,
    decode,
    dropout,
    loading,
    masks,
    model,
    overhead,
    prefill,
    quantised,
    reader,
    report,
    training,
)
from benchmarks.gpu.results import OURS, Row, Table
from benchmarks.gpu.rig import Rig
from ptxwheel.arrays import HostScope
from ptxwheel.devices.cuda.libraries import Torch
from ptxwheel.devices.views import byte_count
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.fake_gpu import run_launches

TINY = {
    prefill: [prefill.Case(256, True, 16, 32, 512), prefill.Case(512, False, 16, 32, 512)],
    decode: [decode.Case("a", 2, 4, 64, 4, 2, 64, 64, 1), decode.Case("b", 1, 1, 32, 2, 1, 576, 512, 1)],
    training: [prefill.Case(64, True, 48, 96, 128), prefill.Case(512, False, 16, 16, 512)],
    dropout: [prefill.Case(64, True, 128, 128, 128)],
    quantised: [
        decode.Case("a", 2, 4, 64, 4, 2, 64, 64, 1),
        decode.Case("b", 1, 1, 64, 2, 1, 576, 512, 1),
        prefill.Case(64, True, 48, 48, 128),
    ],
    masks: [case._replace(length=80, heads=2, head_size=64) for case in masks.CASES],
    overhead: [
        overhead.HostCase(3, 20),
        overhead.MemoryCase(70, 512, 1, True),
        overhead.MemoryCase(1, 200, 2, False),
    ],
    model: [model.Case(stage, 9) for stage in ("prefill", "growing", "static")],
}


class HostRig(Rig):
    """Everything but graphs, events, compilers and processes."""

    device = "cpu"

    def compile(self, function):
        return function

    def synchronize(self):
        pass

    def _capture(self, call):
        return call

    def _time_in_turns(self, calls):
        times = {}
        for name, call in calls.items():
            started = time.perf_counter()
            call()
            times[name] = time.perf_counter() - started
        return times

    def extra_bytes(self, call):
        def spy(name):
            return mock.patch.object(HostScope, name, autospec=True, side_effect=getattr(HostScope, name))

        with spy("workspace") as workspace, spy("empty") as empty:
            result = call()
        arrays = sum(byte_count(*each.args[1:]) for each in empty.call_args_list)
        return sum(each.args[1] for each in workspace.call_args_list) + max(arrays - result.nbytes, 0)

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
    for name, value in {"HEADS": 2, "KV_HEADS": 1, "REPEATS": 1}.items():
        monkeypatch.setattr(overhead, name, value)
    monkeypatch.setattr(quantised, "JUDGED_KEYS", 64)
    monkeypatch.setattr(decode, "LARGE_BYTES", 1)
    monkeypatch.setattr(model, "SHAPE", dict(zip(model.SHAPE, (32, 64, 32, 1, 2, 1), strict=True)))
    return rig


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_blackwell_races_tcgen05_against_flash_attn_4(rig, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", "10.0")
    case = prefill.Case(128, True, 16, 16, 128)
    row = prefill.measure(rig, case)
    assert prefill.ON_TCGEN05 in row.values and "flash-attn-4" in row.absent
    (target,) = (each for each in prefill.tabulate({case: row})[0].targets if "flash-attn-4" in each.text)
    assert not target.met, "a target whose peer is absent is missed"


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("suite", "peers"),
    [
        (prefill, {"FlashAttention-2", "FlexAttention"}),
        (decode, {"matmul + softmax", "read only", "ptxwheel, paged", "ptxwheel, no clusters"}),
        (training, {"FlashAttention-2", "ptxwheel, deterministic"}),
        (dropout, {"ptxwheel, target 8.0"}),
        (quantised, {"ptxwheel, q8_0", "ptxwheel, q4_0", "ptxwheel, fp8"}),
        (masks, {"FlexAttention", "ptxwheel, raw mask", "ptxwheel, BlockMask"}),
        (overhead, set()),
        (model, {"PyTorch", "ptxwheel, first load"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_suite_checks_times_and_reports(rig, suite, peers):
    assert set(suite.QUICK) <= set(suite.CASES)
    tables = suite.tabulate({case: suite.measure(rig, case) for case in TINY[suite]})
    rows = [row for table in tables for row in table.rows]
    assert [row.case for row in rows] == [case.name for case in TINY[suite]]
    for row in rows:
        assert {OURS, *peers} <= row.values.keys(), row.absent
        assert not [reason for reason in row.absent.values() if "wrong result" in reason]
    if suite is overhead:
        assert tables[1].targets[0].met, "memory is counted, not timed"
        assert rows[-1].ratios[overhead.OVER_ALLOWED] > 0.99
    assert f"| {rows[0].case} |" in report.markdown(tables[0])

    for table in suite.tabulate({case: Row(case.name, failure="it broke") for case in TINY[suite]}):
        assert table.targets and not any(target.met for target in table.targets)


def test_only_a_growing_cache_pins_pytorch_to_flash_attention(rig, monkeypatch):
    cudnn_allowed, forward = [], model.forward

    def noting(*arguments):
        cudnn_allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return forward(*arguments)

    monkeypatch.setattr(model, "forward", noting)
    for stage, expected in (("growing", {False}), ("prefill", {True})):
        cudnn_allowed.clear()
        model.measure_here(rig, model.Case(stage, 3))
        assert set(cudnn_allowed) == expected


def test_the_plot_passes_over_a_table_of_failed_rows(tmp_path):
    pytest.importorskip("matplotlib")
    tables = [Table("a", "", [Row("a", {OURS: 1.0})]), Table("b", "", [Row("b", failure="it broke")])]
    report.plot(tmp_path, "no GPU", tables)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@on_fake_driver()
def test_the_suites_that_load_code():
    inside.set_device(0)
    torch._C._cuda_getCurrentRawStream, Torch.device = lambda device: 0, lambda *_: 0
    seen = inside.watch_launches()
    reader.Reader(0, "cpu")(torch.zeros(5000))
    assert (seen[0].grid, seen[0].unpack("QQQ")[1]) == ((2, 1, 1), 1249)

    run_launches(loading.AheadOfTime)
    loading.FRESH_PROCESSES, loading.FIRST_CALL_PEERS = 1, ("cuDNN", "FlashAttention-2")
    cases = [loading.Case("decode", (1, 1, 2, 64), (1, 16, 1, 64), first) for first in (False, True)]
    speed, first = loading.tabulate({case: loading.measure(HostRig(samples=1), case) for case in cases})
    assemblers = {f"{OURS} by {name}" for name in ("ptxas", "driver", "culink", "nvjitlink")}
    assert speed.rows[0].values.keys() == {OURS, loading.AHEAD, *assemblers}, speed.rows[0].absent
    assert loading.OVER_SLOWEST in first.rows[0].ratios
    assert ("FlashAttention-2" in first.rows[0].values, list(first.rows[0].absent)) == (True, ["cuDNN"])


def test_a_wrong_result_is_never_timed(rig):
    q, k, v = rig.random(3, 1, 300, 1, 64)
    expected, row = checking.Expected(q, k, v, masks.causal), Row("case")
    out = rig.kernel()(q, k, v, causal=True)
    assert checking.admit(rig, row, OURS, lambda: out, expected)
    out[0, -1] *= 1.1
    assert not checking.admit(rig, row, "a peer", lambda: out, expected)
    assert "wrong result" in row.absent["a peer"]
    with pytest.raises(checking.WrongResultError):
        checking.admit(rig, row, OURS, lambda: out, expected)


def test_a_result_with_another_rate_of_dropout_is_never_timed(rig):
    tensors = rig.random(3, 1, 128, 1, 64)
    expected = dropout.ExpectedWithNoise(*tensors)
    for rate in 0, 2 * dropout.RATE:
        with pytest.raises(checking.WrongResultError, match="noise"):
            expected.check(rig.kernel()(*tensors, dropout=rate, seed=0), checking.OUR_TOLERANCE)


def test_a_wrong_gradient_is_never_timed(rig):
    d_out, *tensors = rig.random(4, 1, 64, 1, 64)
    expected, fattn = training.ExpectedGradients(d_out, *tensors, True), rig.kernel()
    gradients = fattn.backward(d_out, *tensors, *fattn(*tensors, causal=True, return_lse=True), causal=True)
    expected.check(gradients, checking.OUR_TOLERANCE)
    gradients[1][0, 50] *= 1.1
    with pytest.raises(checking.WrongResultError, match="in dk"):
        expected.check(gradients, checking.OUR_TOLERANCE)


def test_a_peer_that_poisons_the_context_keeps_the_blame(rig, tmp_path):
    rig.blame_file, row = tmp_path / "running", Row("case")
    rig.restart_timer = mock.Mock()  # it would end this process
    refuse = mock.Mock(side_effect=RuntimeError("no kernel for this shape"))
    assert not checking.admit(rig, row, "a peer", refuse, mock.Mock())
    assert (row.absent, rig.blame_file.read_text()) == (
        {"a peer": "RuntimeError: no kernel for this shape"},
        "",
    )

    rig.synchronize = mock.Mock(side_effect=[None, RuntimeError("an illegal memory access")])
    with pytest.raises(RuntimeError, match="illegal"):
        checking.admit(rig, row, "a peer", refuse, mock.Mock())
    assert rig.blame_file.read_text() == "a peer"

    rig.left_out, refuse.call_count = {"a peer": "it poisoned the context"}, 0
    assert not checking.admit(rig, row, "a peer", refuse, mock.Mock())
    assert (refuse.call_count, row.absent) == (0, rig.left_out)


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
