"""Advisory file locks. They only save work: without one, a module may be assembled twice.

The system releases a lock when its holder dies. Waits poll, since a blocking lock has no time limit.
"""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ptxwheel.logs import log

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.05

if sys.platform == "win32":
    import msvcrt

    _HELD = (errno.EACCES, errno.EDEADLOCK)

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def _release(path: Path, descriptor: int) -> None:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        finally:
            os.close(descriptor)
        path.unlink()  # fails while a waiter has it open; that one removes it later

else:
    import fcntl

    _HELD = (errno.EWOULDBLOCK,)

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _release(path: Path, descriptor: int) -> None:
        try:
            path.unlink()  # while it is still locked, or the next holder's file could be removed
        finally:
            os.close(descriptor)


def _try_to_take(path: Path) -> int | None:
    """Return the descriptor that holds the lock, or None while another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        _lock(descriptor)
        if os.path.samestat(os.fstat(descriptor), path.stat()):  # else the last holder has removed it
            return descriptor
    except OSError as error:
        if error.errno not in (*_HELD, errno.ENOENT):
            _release(path, descriptor)
            raise
    os.close(descriptor)
    return None


def _wait_for(path: Path, seconds: float, needless: Callable[[], bool]) -> int | None:
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE_SECONDS
    while (descriptor := _try_to_take(path)) is None:
        if time.monotonic() >= deadline:
            log.warning("another process has held %s for %g s; assembling without it", path, seconds)
            break
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if needless():
            break
    return descriptor


@contextmanager
def locked(path: Path, seconds: float, needless: Callable[[], bool]) -> Iterator[None]:
    """Hold the lock during the block. Go on without it after `seconds`, once `needless()`, or on an error."""
    try:
        descriptor = _wait_for(path, seconds, needless)
    except OSError as error:
        log.debug("going on without the lock %s: %s", path, error)
        descriptor = None
    try:
        yield
    finally:
        if descriptor is not None:
            with suppress(OSError):
                _release(path, descriptor)


def try_out(path: Path) -> None:
    """Take and release a lock. Raises OSError where the file system refuses."""
    if (descriptor := _try_to_take(path)) is not None:
        _release(path, descriptor)
