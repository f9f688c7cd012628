"""Makes `pytest -m gpu` fit for a bare machine and a short run. See docs/internals/on-a-gpu.md.

A kernel that faults ruins its process's CUDA context, and one that hangs cannot be interrupted. So the tests
run in a worker of pytest-xdist, which ends itself in both cases. xdist fails that test and starts another.

PYTEST_DONT_REWRITE, since conftest.py imports this before it names it as a plugin.
"""

import faulthandler
import functools
import json
import os
import re
import tomllib
from collections import Counter
from contextlib import suppress
from importlib import metadata

import pytest

import ptxwheel
from ptxwheel import driver
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context
from ptxwheel.errors import DriverError

_MOST_RESTARTS = 1000
_MAKES_GPU_TESTS = re.compile(rb"mark\.gpu|support\.machines")
_TARGET_IN_ID = re.compile(r"\bgpu-(\d+\.\d+[a-z]?)(-(?:simt|decode|prefill|wgmma|tcgen05)\b)?")


@functools.cache
def why_no_gpu():
    try:
        driver.device(0)
    except DriverError as error:
        return str(error).splitlines()[0]
    return None


def _only_gpu(config):
    return bool(re.fullmatch(r"gpu( and (not )?\w+)*", " ".join(config.option.markexpr.split())))


def pytest_addoption(parser):
    add = parser.getgroup("gpu", "with -m gpu").addoption
    add("--quick", action="store_true", help="one case of each test")
    add("--resume", action="store_true", help="skip the tests that have an outcome in the journal")
    add("--journal", default="build/gpu-tests.jsonl", help="default: %(default)s")
    add("--hang-seconds", type=float, default=180, help="the limit for one test (default: %(default)s)")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Asks xdist for one worker, before it reads its options."""
    option = config.option
    if (option.quick or option.resume) and not _only_gpu(config):
        raise pytest.UsageError("--quick and --resume go with -m gpu")
    if not option.hang_seconds > 0:
        raise pytest.UsageError("--hang-seconds must be more than 0")
    interactive = option.collectonly or option.help or option.usepdb
    if _only_gpu(config) and not (interactive or hasattr(config, "workerinput") or why_no_gpu()):
        if not hasattr(option, "numprocesses"):
            raise pytest.UsageError("-m gpu needs pytest-xdist: install it and execnet")
        if option.numprocesses is None:
            option.numprocesses = 1
        # A worker's queue goes to the back when it ends, so a long one would spoil the order.
        option.dist, option.maxschedchunk = "load", 1
        option.maxworkerrestart = option.maxworkerrestart or _MOST_RESTARTS
        # JAX would take most of the GPU's memory from the tests after its own.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        config.pluginmanager.register(_Journal(config.invocation_params.dir / option.journal, option.resume))
    return (yield)


def pytest_configure(config):
    config.addinivalue_line("markers", "smoke: runs before the other GPU tests, which stop if it fails")
    if _only_gpu(config) and hasattr(config, "workerinput") and not why_no_gpu():
        config.pluginmanager.register(_Worker())


class _Worker:
    def __init__(self):
        self._terminal = os.dup(2)  # during a test, pytest captures the usual one

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item, nextitem):
        # This timer needs no GIL, which a call that hangs may hold.
        faulthandler.dump_traceback_later(item.config.option.hang_seconds, exit=True, file=self._terminal)
        result = yield
        faulthandler.cancel_dump_traceback_later()
        is_last_smoke = (
            item.get_closest_marker("smoke") and nextitem and not nextitem.get_closest_marker("smoke")
        )
        if is_last_smoke and item.session.testsfailed:
            item.session.shouldfail = 'A smoke test failed. To run the others, use -m "gpu and not smoke".'
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        """Waits for the test's kernels, so that a fault or a hang is not blamed on the next test."""
        report = yield
        try:
            in_context(0, call, cuda().cuCtxSynchronize)
        except DriverError as error:
            message = f"\n{report.longreprtext}\n{item.nodeid} has ruined the CUDA context: {error}\n"
            os.write(self._terminal, message.encode())
            os._exit(1)
        return report


class _Journal:
    """A line of JSON for each outcome, written at once, so that nothing is lost if the run is killed."""

    def __init__(self, path, resume):
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not resume:
            path.replace(path.with_suffix(f".previous{path.suffix}"))
        path.touch()
        self._done = []
        for line in path.read_text(encoding="utf-8").splitlines():
            with suppress(ValueError):  # a line that was cut short
                self._done.append(json.loads(line)["test"])

    def pytest_configure_node(self, node):
        node.workerinput["done"] = self._done  # as at the start, since every worker must collect the same

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            row = {"test": report.nodeid, "outcome": report.outcome, "seconds": report.duration}
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(row | {"message": report.longreprtext}), file=file)


def pytest_ignore_collect(collection_path, config):
    """The other tests need g++, hypothesis and the build's requirements even to be imported."""
    if not _only_gpu(config) or not collection_path.match("test_*.py"):
        return None
    sources = collection_path, collection_path.with_name("conftest.py")
    return not any(each.exists() and _MAKES_GPU_TESTS.search(each.read_bytes()) for each in sources) or None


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
    done = set(getattr(config, "workerinput", {}).get("done", ()))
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
