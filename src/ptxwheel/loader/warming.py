"""Loads several modules at once. Threads are enough, since every assembler releases the GIL.

A `ThreadPoolExecutor` would not do: at exit it runs all that is queued, after the main thread it refuses
work, and a forked child would wait for its futures for ever.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ptxwheel.loader import forks
from ptxwheel.logs import log

if TYPE_CHECKING:
    from ptxwheel.launch.module import Module


# An assembler takes a few hundred MB, and every process of a job on one machine may be warming.
_MOST_THREADS = 16
_THREAD_NAME = "ptxwheel-warm"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _program_is_running() -> bool:
    """Whether the process would live on without our threads."""
    return any(
        thread.is_alive() and not thread.daemon and thread.name != _THREAD_NAME
        for thread in threading.enumerate()
    )


class Warming:
    """The modules that `Kernel.warm` or `Kernel.assemble` is loading."""

    def __init__(
        self, loads: Sequence[Callable[[], Module]], ready: Mapping[int, Module], *, background: bool
    ) -> None:
        """`ready` holds, by their place in `loads`, the modules that are in memory and need no thread."""
        self._loads = loads
        self._background = background
        self._waiting = deque(index for index in range(len(loads)) if index not in ready)
        self._outcomes: dict[int, Module | Exception] = dict(ready)
        missing = len(self._waiting)
        count = min(missing, usable_cores(), _MOST_THREADS) if background or missing > 1 else 0
        self._threads: list[threading.Thread] = []
        # A request made after the main thread has ended is the program's last work, so it is all done.
        self._outlives_program = (
            not threading.main_thread().is_alive() and not threading.current_thread().daemon
        )
        if background:
            forks.precede_logging()  # before the caller can fork
        try:
            # No thread can start at a container's limit, nor, in some Pythons, once the main one has ended.
            with suppress(RuntimeError):
                for _ in range(count):
                    # A daemon thread could be killed inside a linker at exit.
                    thread = threading.Thread(target=self._work, name=_THREAD_NAME, daemon=False)
                    thread.start()
                    self._threads.append(thread)
            if not background:
                self.wait()
            elif not self._threads:
                self.outcomes()
        except BaseException:
            self.cancel()
            raise

    @property
    def total(self) -> int:
        """How many modules were asked for."""
        return len(self._loads)

    @property
    def finished(self) -> int:
        """How many of them have loaded or failed."""
        return len(self._outcomes)

    def cancel(self) -> None:
        """Start no further module in the background. `wait` would still load them."""
        self._waiting.clear()

    def wait(self, timeout: float | None = None) -> list[Module]:
        """Return the modules in the order asked for, or raise the first one's error, or TimeoutError."""
        modules = []
        for outcome in self.outcomes(timeout):
            if isinstance(outcome, Exception):
                raise outcome
            modules.append(outcome)
        return modules

    def outcomes(self, timeout: float | None = None) -> list[Module | Exception]:
        """Like `wait`, but a module that failed is represented by its error."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for thread in self._threads:
            thread.join(None if deadline is None else max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                raise TimeoutError(f"{self.finished} of {self.total} modules were ready after {timeout} s")
        for index in range(self.total):
            if index not in self._outcomes:  # left by the threads: after `cancel`, or in a forked child
                self._load(index)
        return [self._outcomes[index] for index in range(self.total)]

    def _work(self) -> None:
        while self._outlives_program or _program_is_running():
            try:
                index = self._waiting.popleft()
            except IndexError:
                return
            self._load(index)

    def _load(self, index: int) -> None:
        try:
            self._outcomes[index] = self._loads[index]()
        except Exception as error:
            self._outcomes[index] = error
            if self._background:  # nobody may ever wait
                log.warning("warming failed: %s", error)
