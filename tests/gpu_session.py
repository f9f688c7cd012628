"""Makes `pytest -m gpu` fit for a bare machine and a short stay. docs/on-a-gpu.md is the manual.

A kernel that faults ruins its process's CUDA context, and one that hangs cannot be interrupted. So the first
pytest process only supervises: it starts another, and after such a test a new one for the tests that remain.
A journal, with a line of JSON for each start and each outcome, tells them how far the run has come.
"""

import math
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

import ptxwheel
from ptxwheel import driver
from tests.gpu_journal import Journal
from tests.gpu_probe import fault_on_gpu, why_no_gpu

QUICK_MINUTES = 3
_SUPERVISED = "PTXWHEEL_TESTS_SUPERVISED"
_RESTART = 75  # the exit status of a process whose CUDA context is ruined
_MOST_HANGS = 3
_FAILURES = ("failed", "crashed", "hung")
_TARGET_IN_ID = re.compile(r"\bgpu-(\d+\.\d+[a-z]?)(-(?:simt|decode|prefill|wgmma)\b)?")


def pytest_addoption(parser):
    add = parser.getgroup("gpu", "with -m gpu").addoption
    add("--quick", action="store_true", help=f"one case of each test, in {QUICK_MINUTES} minutes at most")
    add("--minutes", type=float, help="stop after this long")
    add("--resume", action="store_true", help="pass over the tests that have an outcome in the journal")
    add("--journal", type=Path, default=Path("build/gpu-tests.jsonl"), help="default: %(default)s")
    add("--hang-seconds", type=float, default=180, help="the limit for one test (default: %(default)s)")


def pytest_configure(config):
    config.addinivalue_line("markers", "smoke: runs before the other GPU tests, which stop if it fails")
    if _is_supervised(config):
        config.pluginmanager.register(_Recorder(_journal(config)))


def _only_gpu(config):
    return bool(re.fullmatch(r"gpu( and (not )?\w+)*", " ".join(config.option.markexpr.split())))


def _is_supervised(config):
    return _only_gpu(config) and os.environ.get(_SUPERVISED) == str(os.getppid())


def _journal(config):
    return Journal(config.invocation_params.dir / config.option.journal)


# Collecting


def pytest_ignore_collect(collection_path, config):
    """The other tests need g++, hypothesis and the build's requirements even to be imported."""
    if not _only_gpu(config) or not collection_path.match("test_*.py"):
        return None
    sources = collection_path, collection_path.with_name("conftest.py")
    return not any(each.exists() and b"mark.gpu" in each.read_bytes() for each in sources) or None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file or folder that needs an absent package is skipped, and does not stop the run."""
    report = yield
    if report.failed and _only_gpu(collector.config):
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)", str(report.longrepr))
        if missing and missing[1] not in ("ptxwheel", "tests", "benchmarks"):
            report.outcome = "skipped"
            report.longrepr = str(collector.path), 0, f"Skipped: needs {missing[1]}"
    return report


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Smoke tests, then the first case of every test on the GPU's own target, then the second, and so on."""
    if not _only_gpu(config) or why_no_gpu():
        return
    own_target, seen, ranks = ptxwheel.load_kernel("fattn").target, Counter(), {}
    for item in items:
        named = _TARGET_IN_ID.search(item.name)
        test = item.nodeid.partition("[")[0], named and named[0]
        is_smoke = item.get_closest_marker("smoke") is not None
        ranks[item] = not is_smoke, bool(named) and named[1] != own_target, 0 if is_smoke else seen[test]
        seen[test] += 1
    done = _journal(config).outcomes() if _is_supervised(config) else {}
    kept = [item for item in items if item.nodeid not in done]
    kept = [item for item in kept if not (config.option.quick and any(ranks[item][1:]))]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = sorted(kept, key=ranks.get)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and item.path.parent.name == "backend":
        project = tomllib.loads((item.config.rootpath / "pyproject.toml").read_text(encoding="utf-8"))
        for requirement in project["build-system"]["requires"]:
            name = re.match(r"[\w-]+", requirement)[0]
            if not any(metadata.distributions(name=name)):
                pytest.skip(f"builds a wheel, which needs {name}")


def pytest_report_header(config):
    if _only_gpu(config):
        gpu = why_no_gpu() or driver.device(0).name
        return f"ptxwheel {ptxwheel.__version__} from {ptxwheel.__path__[0]}; GPU: {gpu}"
    return None


# The process that runs the tests


class _Recorder:
    def __init__(self, journal):
        self._journal, self._reports = journal, []

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item, nextitem):
        self._reports.clear()
        smoke = item.get_closest_marker("smoke") is not None
        self._journal.add(item.nodeid, "started", smoke=smoke)
        result = yield
        failures = [each.longreprtext for each in self._reports if each.failed]
        skips = [each.longreprtext for each in self._reports if each.skipped]
        fault = fault_on_gpu()
        outcome = "failed" if failures or fault else "skipped" if skips else "passed"
        message = "\n".join([*failures, *filter(None, [fault]), *skips])
        seconds = sum(each.duration for each in self._reports)
        self._journal.add(item.nodeid, outcome, smoke=smoke, seconds=seconds, message=message)
        if fault:
            pytest.exit(f"{item.nodeid} has ruined the CUDA context: {fault}", _RESTART)
        if smoke and nextitem and not nextitem.get_closest_marker("smoke") and _smoke_failed(self._journal):
            pytest.exit("a smoke test failed", pytest.ExitCode.TESTS_FAILED)
        return result


def _smoke_failed(journal):
    return any(row["smoke"] and row["outcome"] in _FAILURES for row in journal.outcomes().values())


# The process that supervises


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    option = config.option
    if not _only_gpu(config):
        if option.quick or option.resume or option.minutes is not None:
            raise pytest.UsageError("--quick, --minutes and --resume go with -m gpu")
        return None
    if not all(each is None or each > 0 for each in (option.minutes, option.hang_seconds)):
        raise pytest.UsageError("--minutes and --hang-seconds must be more than 0")
    interactive = option.collectonly or option.help or option.usepdb
    in_parallel = getattr(option, "numprocesses", None) or hasattr(config, "workerinput")
    if _is_supervised(config) or interactive or in_parallel or why_no_gpu():
        return None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that `timeout` ends the tests too
    journal = _journal(config)
    journal.begin(keep=option.resume)
    stopped, status = _supervise(config, journal)
    return _summarise(journal, stopped, status)


def _supervise(config, journal):
    """Returns why the run stopped early, if it did, and the last process's exit status."""
    option, hangs = config.option, 0
    deadline = time.monotonic() + 60 * (option.minutes or (QUICK_MINUTES if option.quick else math.inf))
    while True:
        status = _run_pytest(config, journal, deadline)
        if status is None and time.monotonic() >= deadline:
            return "The time ran out. Go on with --resume.", 0
        if running := journal.running():
            outcome = "hung" if status is None else "crashed"
            why = f"stopped after {option.hang_seconds:g} s" if status is None else f"exit status {status}"
            journal.add(running["test"], outcome, smoke=running["smoke"], message=why)
            hangs += status is None
        if "not smoke" not in option.markexpr and _smoke_failed(journal):
            return 'A smoke test failed. To run the others anyway, use -m "gpu and not smoke".', 1
        if hangs == _MOST_HANGS:
            return f"{hangs} tests hung. Go on with --resume, and leave their kind out with -k.", 1
        if status is None and not running:
            return "pytest hung outside any test.", 1
        if not running and status != _RESTART:
            nothing_left = status == pytest.ExitCode.NO_TESTS_COLLECTED and journal.outcomes()
            return None, 0 if nothing_left else status


def _run_pytest(config, journal, deadline):
    """The exit status, or None if the process was stopped."""
    command = [sys.executable, "-m", "pytest", *map(str, config.invocation_params.args)]
    # JAX would take most of the GPU's memory from the tests after its own.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, _SUPERVISED: str(os.getpid())}
    journal.path.touch()
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, process_group=0)
    try:
        while time.monotonic() < deadline and journal.idle_seconds() < config.option.hang_seconds:
            if process.poll() is not None:
                return process.returncode
            time.sleep(0.1)
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def _summarise(journal, stopped, status):
    rows = journal.outcomes().values()
    failures = [row for row in rows if row["outcome"] in _FAILURES]
    counts = ", ".join(f"{n} {outcome}" for outcome, n in Counter(row["outcome"] for row in rows).items())
    print("", *(f"{row['outcome'].upper()} {row['test']}" for row in failures), sep="\n")
    print(f"On the GPU: {counts or 'no test ended'}. The journal is {journal.path}. {stopped or ''}".strip())
    return 1 if failures or (stopped and not rows) else status
