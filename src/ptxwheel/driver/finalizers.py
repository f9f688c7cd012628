"""Runs clean-up when an object is dropped, without swallowing Ctrl-C.

Python prints and discards any exception that leaves a `__del__`, KeyboardInterrupt included, and it may raise
one before the method's first line. A generator that is dropped resumes inside its `try`, so it catches them
all. It then has the exception raised again in the code that dropped it.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import suppress

from ptxwheel.errors import DriverError

_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def when_dropped(release: Callable[[], object]) -> object:
    """Return a token that calls `release` when it is dropped, and again if that call is interrupted."""
    token = _wait_to_be_dropped(release, sys.is_finalizing)
    next(token)
    return token


def _wait_to_be_dropped(
    release: Callable[[], object], exiting: Callable[[], bool]
) -> Generator[None, None, None]:
    try:
        try:
            yield
        except GeneratorExit:
            if not exiting():
                release()
    except DriverError:
        pass  # a forked child or a failed context has nothing to release
    except (KeyboardInterrupt, SystemExit) as interrupt:
        raiser = _raiser(interrupt)
        with suppress(DriverError):
            release()
        del raiser  # last, since any further call here would be the code that raises


def _raiser(interrupt: BaseException) -> object:
    """Return an object that, once dropped, makes this thread's next Python code raise `interrupt`."""
    # The interpreter only takes a class, so this one stands for the instance, which has the exit status.
    stand_in = type("Interrupt", (type(interrupt),), {"__new__": lambda *_: interrupt})
    schedule = functools.partial(_raise_in_thread, threading.get_ident(), stand_in)
    return type("Raiser", (), {"__del__": staticmethod(schedule)})()
