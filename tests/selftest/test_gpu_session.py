"""`pytest -m gpu` on a bare machine, and with tests that hang, crash or ruin the CUDA context."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_driver import FakeDriver

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TESTS = """
import ctypes, os, signal
import pytest

pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("case", ["gpu-8.0-a", "gpu-9.0a-a", "gpu-9.0a-b"])
def test_many(case): pass

def test_faults(): os.environ["FAKE_CUDA_FAIL"] = "cuCtxSynchronize=700"

def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)

def test_hangs(): ctypes.PyDLL(None).sleep(600)  # with the GIL held

@pytest.mark.smoke
def test_smoke(): assert "BROKEN" not in os.environ
"""
SHORT_LIMIT = """
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    item.config.option.hang_seconds = 0.2 if item.name == "test_hangs" else 180
    return (yield)
"""


def run_pytest(folder, environment, *words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", *words]
    environment = environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def session(tmp_path):
    """Returns the finished process, and each test's outcome in the order of the run."""
    (tmp_path / "test_toys.py").write_text(TESTS)
    (tmp_path / "conftest.py").write_text(SHORT_LIMIT)
    (tmp_path / "test_needy.py").write_text("import an_absent_package  # mark.gpu")
    (tmp_path / "test_host.py").write_text("raise SystemExit('this file has no test for a GPU')")
    environment = FakeDriver(tmp_path, devices=["9.0"]).environ() | {"PYTHONPATH": str(ROOT)}

    def run(*words, **variables):
        plugins = "-p", "xdist", "-p", "tests.support.gpu_session"
        done = run_pytest(tmp_path, environment | variables, *plugins, *words)
        rows = map(json.loads, (tmp_path / "build/gpu-tests.jsonl").read_text().splitlines())
        return done, [(row["test"].partition("::test_")[2], row["outcome"]) for row in rows]

    return run


def test_a_fault_a_crash_and_a_hang_each_cost_one_test(session):
    done, outcomes = session("--dist=loadfile")  # as ./run-tests passes
    passed = [
        (name, "passed") for name in ("smoke", "many[gpu-9.0a-a]", "many[gpu-9.0a-b]", "many[gpu-8.0-a]")
    ]
    failed = [(name, "failed") for name in ("faults", "crashes", "hangs")]
    assert sorted(outcomes) == sorted(passed + failed), done.stdout + done.stderr
    assert done.returncode == 1 and "3 failed, 4 passed" in done.stdout
    assert "test_faults has ruined the CUDA context" in done.stderr and "in test_hangs" in done.stderr


def test_a_quick_run_and_its_resumption(session):
    done, quick = session("--quick", "-k", "many or smoke")
    assert (done.returncode, [name for name, _ in quick]) == (0, ["smoke", "many[gpu-9.0a-a]"])
    done, resumed = session("--resume", "-k", "many or smoke", BROKEN="1")
    assert done.returncode == 0
    assert resumed == [*quick, ("many[gpu-9.0a-b]", "passed"), ("many[gpu-8.0-a]", "passed")]


def test_a_failed_smoke_test_stops_the_run(session):
    done, outcomes = session(BROKEN="1")
    assert done.returncode != 0 and outcomes == [("smoke", "failed")]
    assert "gpu and not smoke" in done.stdout


def test_the_gpu_tests_are_collected_on_a_bare_machine(tmp_path):
    absent = [
        "hypothesis",
        "matplotlib",
        "setuptools",
        "pycxxfilt",
        "build",
        "twine",
        "torch",
        "nvidia",
        "gguf",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    done = run_pytest(ROOT, os.environ | {"PYTHONPATH": str(tmp_path), "PATH": ""}, "--collect-only")
    assert done.returncode == 0, done.stdout[-3000:]
    for name in ("selftest/test_on_gpu", "launch/test_on_gpu", "attention/test_masks", "loader/test_doctor"):
        assert f"tests/{name}.py::" in done.stdout
