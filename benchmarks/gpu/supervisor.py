"""Measures each row in a worker process, and starts another when a contender crashes, hangs or poisons it.

A failed capture or an illegal access leaves a CUDA context unusable, so only a new process can go on. The
worker keeps the name of the running contender in a file, which tells the supervisor whom to leave out.
"""

import importlib
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.blame import EVERY_PEER, summary
from benchmarks.gpu.results import OURS, Row

_POLL_SECONDS = 0.1


class OutOfTimeError(Exception):
    pass


class _WorkerError(Exception):
    def __init__(self, reason, hung=False):
        super().__init__(reason)
        self.hung = hung


def _serve(connection, rig):
    os.setpgid(0, 0)  # so that the processes that it starts can be killed with it
    try:
        while True:
            suite, case, rig.left_out = connection.recv()
            connection.send(importlib.import_module(suite).measure(rig, case))
            rig.release_memory()
    except EOFError:
        pass
    except Exception as error:
        traceback.print_exc()
        connection.send(summary(error))


class Supervisor:
    """`step_seconds` limits one step, such as one contender's compile. `deadline` is a monotonic time."""

    def __init__(self, rig, step_seconds, deadline=math.inf):
        self._rig, self._step_seconds, self._deadline = rig, step_seconds, deadline
        self._folder = tempfile.TemporaryDirectory(prefix="ptxwheel-benchmarks-")
        rig.blame_file = Path(self._folder.name, "running")
        self._worker = self._connection = None
        # A hang costs the whole time limit, so each is paid for once.
        self._hung_peers, self._hung_suites = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def measure(self, suite, case):
        """The case's row, by the module named `suite`. A peer that ends the worker is left out of a retry."""
        if suite in self._hung_suites:
            return Row(case.name, failure=self._hung_suites[suite])
        left_out = dict(self._hung_peers)
        while True:
            try:
                return self._ask(suite, case, left_out)
            except _WorkerError as error:
                self._stop()
                culprit = self._rig.blame_file.read_text(encoding="utf-8")
                if not culprit or culprit.startswith(OURS) or culprit in left_out:
                    if error.hung:
                        self._hung_suites[suite] = f"not tried, since {case.name} hung"
                    return Row(case.name, failure=f"in {culprit}: {error}" if culprit else str(error))
                together = "the contenders failed while they took turns: " * (culprit == EVERY_PEER)
                left_out[culprit] = f"{together}{error}"
                if error.hung and culprit != EVERY_PEER:
                    self._hung_peers[culprit] = f"{error}, in {case.name}"

    def _ask(self, suite, case, left_out):
        self._check_deadline()
        self._rig.blame("")
        if self._worker is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._worker = context.Process(target=_serve, args=(theirs, self._rig))
            self._worker.start()
            theirs.close()
        try:
            self._connection.send((suite, case, left_out))
            while not self._connection.poll(_POLL_SECONDS):
                self._check_deadline()
                if time.time() - self._rig.blame_file.stat().st_mtime > self._step_seconds:
                    raise _WorkerError(f"hung for {self._step_seconds:g} s", hung=True)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._worker.join(5)
            raise _WorkerError(f"crashed, with exit status {self._worker.exitcode}") from None
        if isinstance(answer, str):
            raise _WorkerError(answer)
        return answer

    def _check_deadline(self):
        if time.monotonic() >= self._deadline:
            raise OutOfTimeError

    def _stop(self):
        if self._worker is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._worker.pid, signal.SIGKILL)
            self._worker.kill()  # it may not have made its group yet
            self._worker.join(10)
            self._connection.close()
            self._worker = None
