"""Makes `fork` wait until other threads' loads have finished.

A child has only the thread that forked. Whatever another thread held at that moment (a linker's
mutex, an import lock, a cache lock) would stay held in the child for ever.
"""

import functools
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT_SECONDS = 120.0


class _ForkGate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._loads = 0
        self._forks = 0

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Make a fork in another thread wait until the block ends. Does not nest."""
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._loads += 1
        try:
            if threading.active_count() > 1:  # or else nobody can fork meanwhile
                precede_logging()
            yield
        finally:
            with self._changed:
                self._loads -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: not self._loads, _LONGEST_WAIT_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


def _register() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@functools.cache
def precede_logging() -> None:
    """Logging's fork hook takes a lock that loads need, so ours must run first by registering later."""
    importlib.import_module("logging")
    _register()


_gate = _ForkGate()
postponed = _gate.postponed
_register()
