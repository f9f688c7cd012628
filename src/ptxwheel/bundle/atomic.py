"""Writes a file so that other processes see all of it or none of it."""

import contextlib
import os
from collections.abc import Callable


def write_atomically(
    path: str | os.PathLike[str],
    data: bytes,
    *,
    mode: int = 0o666,
    temporary: str | os.PathLike[str] | None = None,
    check: Callable[[os.stat_result], None] | None = None,
) -> None:
    """Write a new file beside `path`, then rename it. The folder must exist, and the umask applies to `mode`.

    `temporary` names that file, for a caller that sweeps up after killed writers. `check` is given its status
    before the rename, and may raise. There is no fsync.
    """
    if temporary is None:
        temporary = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.partial")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if check:
                file.flush()
                check(os.fstat(file.fileno()))
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
