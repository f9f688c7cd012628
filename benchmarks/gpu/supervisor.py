"""Measures each row in a worker process, and starts another when a contender crashes, hangs or poisons it.

A failed capture or an illegal access leaves a CUDA context unusable, so only a new process can go on. The
worker keeps the name of the running contender in a file, which tells the supervisor whom to leave out.
"""

import faulthandler
import importlib
import math
import multiprocessing
import tempfile
import time
import traceback
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.gpu.results import OURS, Row

EVERY_PEER = "every peer"  # takes the blame while the contenders' work is interleaved


class OutOfTimeError(Exception):
    pass


def summary(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def guarded(function, rig, *arguments):
    """What a new process runs: `function` under the rig's time limit."""
    rig.restart_timer()
    try:
        return function(rig, *arguments)
    except Exception as error:  # a compiler's own may not survive the way to the parent process
        traceback.print_exc()
        raise RuntimeError(summary(error)) from None


class Accountable:
    """The worker's side. The supervisor sets the fields."""

    def __init__(self):
        self.blame_file = None
        self.step_seconds = self.deadline = math.inf
        self.left_out = {}  # why each of these peers must not run

    def synchronize(self):
        """Wait for the device, and raise if its work has failed."""

    def release_memory(self):
        """Give back what the last row held."""

    def restart_timer(self):
        """When it runs out, the process prints where it is and ends."""
        seconds = min(self.step_seconds, self.deadline - time.monotonic())
        faulthandler.dump_traceback_later(max(seconds, 1e-3), exit=True)

    def blame(self, contender):
        """Tell the supervisor who is running. Each call also starts the time limit anew."""
        if self.blame_file:
            self.blame_file.write_text(contender, encoding="utf-8")
            self.restart_timer()

    @contextmanager
    def running(self, contender):
        """If the block raises, hangs or leaves a fault on the GPU, the blame stays with this contender."""
        self.synchronize()
        self.blame(contender)
        yield
        self.synchronize()
        self.blame("")

    def allows(self, row, contender):
        """Whether the contender may run. If not, the row says why."""
        reason = self.left_out.get(contender) or self.left_out.get(EVERY_PEER)
        if reason and not contender.startswith(OURS):
            row.absent[contender] = reason
            return False
        return True


def _measure(rig, suite, case):
    rig.blame("")
    rig.release_memory()
    return importlib.import_module(suite).measure(rig, case)


class Supervisor:
    """`step_seconds` limits one step, such as one contender's compile. `deadline` is a monotonic time."""

    def __init__(self, rig, step_seconds, deadline=math.inf):
        self._rig, self._worker = rig, new_process()
        self._folder = tempfile.TemporaryDirectory(prefix="ptxwheel-benchmarks-")
        rig.blame_file = Path(self._folder.name, "running")
        rig.step_seconds, rig.deadline = step_seconds, deadline
        # A hang costs the whole time limit, so each is paid for once.
        self._hung_peers, self._hung_suites = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._worker.shutdown()
        self._folder.cleanup()

    def measure(self, suite, case):
        """The case's row, by the module named `suite`. A peer that ends the worker is left out of a retry."""
        if suite in self._hung_suites:
            return Row(case.name, failure=self._hung_suites[suite])
        rig = self._rig
        rig.left_out = dict(self._hung_peers)
        while time.monotonic() < rig.deadline:
            rig.blame_file.write_text("")
            try:
                return self._worker.submit(guarded, _measure, rig, suite, case).result()
            except BrokenProcessPool:
                hung = time.time() - rig.blame_file.stat().st_mtime >= rig.step_seconds
                reason = f"hung for {rig.step_seconds:g} s" if hung else "crashed"
            except RuntimeError as error:
                hung, reason = False, str(error)
            self._worker.shutdown()
            self._worker = new_process()
            if time.monotonic() >= rig.deadline:
                break
            culprit = rig.blame_file.read_text(encoding="utf-8")
            if not culprit or culprit.startswith(OURS) or culprit in rig.left_out:
                if hung:
                    self._hung_suites[suite] = f"not tried, since {case.name} hung"
                return Row(case.name, failure=f"in {culprit}: {reason}" if culprit else reason)
            together = "the contenders failed while they took turns: " * (culprit == EVERY_PEER)
            rig.left_out[culprit] = together + reason
            if hung and culprit != EVERY_PEER:
                self._hung_peers[culprit] = f"{reason}, in {case.name}"
        raise OutOfTimeError
