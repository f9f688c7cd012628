"""`pytest -m gpu` on a bare machine, and with tests that hang, crash or ruin the CUDA context."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fake_driver import FakeDriver
from tests.gpu_journal import Journal

ROOT = Path(__file__).parents[2]
TESTS = """
import os, signal, time
import pytest

pytestmark = pytest.mark.gpu

@pytest.mark.parametrize("case", ["gpu-8.0-a", "gpu-9.0a-a", "gpu-9.0a-b"])
def test_many(case): pass

def test_faults(): os.environ["FAKE_CUDA_FAIL"] = "cuCtxSynchronize=700"

def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)

def test_hangs():
    os.utime("build/gpu-tests.jsonl", (0, 0))  # as if the time limit had passed
    time.sleep(600)

@pytest.mark.smoke
def test_smoke(): assert "BROKEN" not in os.environ
"""


def run_pytest(folder, environment, *words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", *words]
    environment = environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def session(tmp_path):
    """Returns the finished process, and each test's outcome in the order of the run."""
    (tmp_path / "test_toys.py").write_text(TESTS)
    (tmp_path / "test_needy.py").write_text("import an_absent_package  # mark.gpu")
    (tmp_path / "test_host.py").write_text("raise SystemExit('this file has no test for a GPU')")
    environment = FakeDriver(tmp_path, devices=["9.0"]).environ() | {"PYTHONPATH": str(ROOT)}

    def run(*words, **variables):
        done = run_pytest(tmp_path, environment | variables, "-p", "tests.gpu_session", *words)
        rows = Journal(tmp_path / "build/gpu-tests.jsonl").outcomes()
        return done, [(test.partition("::test_")[2], row["outcome"]) for test, row in rows.items()]

    return run


def test_the_run_survives_each_kind_of_failure(session):
    done, outcomes = session()
    assert outcomes == [
        ("smoke", "passed"),
        ("many[gpu-9.0a-a]", "passed"),
        ("faults", "failed"),
        ("crashes", "crashed"),
        ("hangs", "hung"),
        ("many[gpu-9.0a-b]", "passed"),
        ("many[gpu-8.0-a]", "passed"),
    ], done.stdout + done.stderr
    assert done.returncode == 1 and "4 passed, 1 failed, 1 crashed, 1 hung" in done.stdout


def test_a_quick_run_and_its_resumption(session):
    done, quick = session("--quick", "-k", "many or smoke")
    assert (done.returncode, [name for name, _ in quick]) == (0, ["smoke", "many[gpu-9.0a-a]"])
    done, resumed = session("--resume", "-k", "many or smoke", BROKEN="1")
    assert (done.returncode, resumed[:2], len(resumed)) == (0, quick, 4)


def test_a_failed_smoke_test_stops_the_run(session):
    done, outcomes = session(BROKEN="1")
    assert (done.returncode, outcomes) == (1, [("smoke", "failed")])
    assert "gpu and not smoke" in done.stdout


def test_a_run_with_no_time_is_no_pass(session):
    done, outcomes = session("--minutes=0.0001")
    assert (done.returncode, outcomes) == (1, [])
    assert "The time ran out" in done.stdout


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
