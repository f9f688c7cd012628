"""`ptxwheel selftest` with its child processes, on the CPU device and on the fake driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ptxwheel import NoDeviceError, driver, supervision
from ptxwheel.cli import selftest as selftest_command
from ptxwheel.selftest import supervisor
from tests.support import sabotage
from tests.support.fake_driver import FakeDriver
from tests.support.loading import command

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _no_choice_of_device(monkeypatch):
    for name in ("DEVICE", "CPU_ARCH", "TARGET"):
        monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)


@pytest.fixture
def no_gpu(monkeypatch):
    def refuse(*_):
        raise NoDeviceError("the driver is absent")

    monkeypatch.setattr(driver, "current_device", refuse)


@pytest.fixture
def on_gpu(tmp_path):
    """Returns the exit status, the JSON and the text."""

    def run(*words, fault=None, arch="9.0", **settings):
        path = os.pathsep.join(map(str, (sabotage.install(tmp_path, fault), ROOT)))
        environment = FakeDriver(tmp_path, devices=[arch], **settings).environ() | {"PYTHONPATH": path}
        arguments = [sys.executable, "-m", "ptxwheel", "selftest", "--json", "--quick", *words]
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        assert not done.stderr
        data = json.loads(done.stdout)
        return done.returncode, data, selftest_command.render(data, verbose=True)

    return run


def outcomes(data):
    return [(check["dtype"], check["outcome"]) for family in data["families"] for check in family["checks"]]


def test_with_no_gpu_it_uses_the_cpu_device_and_says_so(no_gpu, capsys):
    done = command(capsys, "selftest", "append")
    assert done.status == 0
    assert "There is no GPU: the driver is absent.\nOn the CPU device, acting as 9.0." in done.output
    assert "append  passed  9.0a    4 of 4" in done.output
    assert done.output.endswith("1 family passed on the CPU device.\n")


def test_a_gpu_that_was_asked_for_is_never_replaced(no_gpu, capsys, monkeypatch):
    assert command(capsys, "selftest", "--device", "cuda", "--json").data["error"]["type"] == "NoDeviceError"
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cuda")
    assert command(capsys, "selftest", "--json").data["error"]["type"] == "NoDeviceError"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["mma"], "Choose from: simt, decode"),
        (["--timeout", "0"], "--timeout must be"),
        (["--timeout", "nan"], "--timeout must be"),
        (["--arch", "hopper"], "--arch: "),
        (["--arch", "9.0", "--device", "0"], "PTXWHEEL_TARGET"),
        (["--device", "gpu"], "device must be"),
    ],
)
def test_wrong_usage(capsys, words, advice):
    done = command(capsys, "selftest", *words)
    assert done.status == 2 and advice in done.errors


def test_on_a_gpu_with_neither_torch_nor_ml_dtypes(on_gpu):
    status, data, text = on_gpu("wgmma", "simt")
    assert (status, data["ok"], data["device"]["id"], data["device"]["no_gpu"]) == (0, True, 0, None)
    assert outcomes(data) == [("float16", "passed"), ("bfloat16", "passed")] * 2
    assert [check["target"] for check in data["families"][1]["checks"]] == ["7.0", "7.5"]
    for family in data["families"]:
        assert [load["origin"] for load in family["first_loads"]] == ["jit"] * 2
        assert [load["origin"] for load in family["cached_loads"]] == ["cache"] * 2
    assert "wgmma_bf16_128" in text and text.endswith("2 families passed on the GPU.")


def test_training_and_quantised_caches_through_the_driver(on_gpu):
    status, data, _ = on_gpu("backward", "quantised")
    assert status == 0 and outcomes(data) == [("float16", "passed"), ("bfloat16", "passed")] * 2


def test_tcgen05_is_checked_with_no_tuning_and_skipped_by_an_older_driver(on_gpu, monkeypatch):
    status, data, _ = on_gpu("tcgen05", arch="10.3")
    assert status == 0 and outcomes(data) == [("float16", "passed"), ("bfloat16", "passed")]
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "driver")
    status, data, _ = on_gpu("tcgen05", "append", arch="10.0", version="12.8")
    assert (status, [family["outcome"] for family in data["families"]]) == (0, ["skipped", "passed"])


def test_a_family_that_the_gpu_lacks_is_no_pass(on_gpu):
    status, _, text = on_gpu("wgmma", arch="8.6")
    assert "wgmma was skipped: the wheel has no such module for compute capability 8.6." in text
    assert status == 1 and text.endswith("Nothing was checked.")


@pytest.mark.parametrize(
    ("fault", "expected", "words"),
    [
        ("idle", ["wrong", "wrong"], "float16, contiguous cache: wrong."),
        ("idle from the cache", ["wrong", "wrong"], "contiguous cache, from the cache: wrong."),
        ("crash", ["crashed"], "append, float16, contiguous cache: crashed. The process ended with signal 9"),
        ("illegal access", ["error"], "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_a_failure_is_a_result(on_gpu, fault, expected, words):
    status, data, text = on_gpu("append", fault=fault)
    assert (status, data["ok"], [outcome for _, outcome in outcomes(data)]) == (1, False, expected)
    assert words in text and "1 family failed." in text


def test_a_hang_is_a_result_and_the_next_family_still_runs(on_gpu):
    status, data, text = on_gpu("append", "prepare_mask", "--timeout", "3", fault="hang")
    assert (status, [family["outcome"] for family in data["families"]]) == (1, ["hung", "hung"])
    assert "hung. The process was stopped after 3 s." in text


def test_a_child_that_does_not_stop_itself_is_killed(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(supervision, "_GRACE_SECONDS", 0.2)
    report = supervisor.check_family("append", "cpu", "9.0", seconds=0.1)
    assert (report["outcome"], report["checks"][0]["name"]) == ("hung", "outside any check")


def test_the_innermost_frames_of_a_stack_are_shown():
    frames = [f"  File {depth}" for depth in range(30)]
    log = "\n".join(["loaded a module", "Thread 0x1 (most recent call first):", *frames])
    assert selftest_command._excerpt(log)[:2] == frames[:2]
    assert selftest_command._excerpt("\n".join(frames))[-1] == frames[-1]
