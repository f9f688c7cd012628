"""Keeps other libraries' arrays alive while the GPU uses them, and lets go of them soon afterwards."""

import functools
import threading
import time
from collections import deque
from contextlib import suppress

from ptxwheel.driver import memory
from ptxwheel.driver.api import creation_lock, cuda
from ptxwheel.driver.context import in_context, outside_capture
from ptxwheel.driver.finalizers import when_dropped
from ptxwheel.driver.streams import record_event

_POLL_SECONDS = 0.02


class _Loan:
    """Objects that must live until the work now on a stream of the current context is done."""

    def __init__(self, owners: object, device: int, stream: int) -> None:
        self.owners, self.device = owners, device
        self.event = record_event(stream)
        # Several threads may be querying the event, so the last to let go of the loan destroys it.
        self._token = when_dropped(functools.partial(_destroy, [self.event]))


def _destroy(events: list[object]) -> None:
    while events:
        cuda().cuEventDestroy(events.pop())


_loans: deque[_Loan] = deque()
_watcher: threading.Thread | None = None


def retain(owners: object, device: int, stream: int) -> None:
    """Keep objects alive until the work now on the stream is done. Does not wait."""
    _loans.append(in_context(device, _Loan, owners, device, stream))
    _end_finished_loans()
    if _loans and not (_watcher and _watcher.is_alive()):
        _start_watcher()


def release_unused() -> None:
    """Let go of everything that the GPU has finished with. Does not wait."""
    _end_finished_loans()
    memory.free_postponed()


def _end_finished_loans() -> None:
    # Stopping at the first unfinished loan keeps a call cheap when the host is far ahead of the GPU.
    while _loans:
        try:
            loan = _loans[0]
        except IndexError:  # another thread has just ended it
            return
        if not in_context(loan.device, outside_capture, _end_if_finished, loan):
            return


def _end_if_finished(loan: _Loan) -> bool:
    if cuda().cuEventQuery(loan.event)[0].name == "CUDA_ERROR_NOT_READY":
        return False
    loan.owners = None  # here, so that their library frees them in the right context
    with suppress(ValueError, IndexError):  # another thread has just done so
        _loans.remove(loan)
    return True


def _start_watcher() -> None:
    global _watcher
    with creation_lock, suppress(RuntimeError):  # where no thread can start, the next call ends the loans
        if not (_watcher and _watcher.is_alive()):
            # A daemon thread could be killed inside the driver at exit.
            _watcher = threading.Thread(target=_watch, name="ptxwheel-release", daemon=False)
            _watcher.start()


def _watch() -> None:
    """End the loans of a program's last calls, which no later call would do."""
    global _watcher
    memory.postpone_frees_in_this_thread()
    while threading.main_thread().is_alive():
        time.sleep(_POLL_SECONDS)
        _end_finished_loans()
        with creation_lock:
            # Stepping down before the check means that a loan made meanwhile starts a new watcher.
            me, _watcher = _watcher, None
            if not _loans:
                return
            _watcher = me
