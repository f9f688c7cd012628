"""Runs one of our modules in a child process under a time limit, so that a crash or a hang is a result."""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ptxwheel import environment

_GRACE_SECONDS = 5.0  # the child stops itself at the limit, and first prints where it was


class Ending(NamedTuple):
    status: int | None
    """The exit status, or None if the process had to be killed."""
    outcome: str
    """What to call it if the child left its work unfinished: "hung" or "crashed"."""
    message: str


def supervise(module: str, arguments: Sequence[str], log: Path, seconds: float) -> Ending:
    """The child should first call `stop_after(seconds)`. What it prints goes to `log`."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    # The child must import the ptxwheel that this process did, however that was found.
    variables = environment.everything() | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    started = time.monotonic()
    with log.open("wb") as output:
        child = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        status = child.wait(seconds + _GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        child.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver may never end
            child.wait(_GRACE_SECONDS)
    if time.monotonic() - started >= seconds:
        return Ending(status, "hung", f"The process was stopped after {seconds:g} s.")
    return Ending(status, "crashed", f"The process ended with {_describe(status)}.")


def stop_after(seconds: float) -> None:
    """End this process then, even if its supervisor has gone. A crash or a hang prints the stack."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds, exit=True)


def _describe(status: int | None) -> str:
    if status is not None and status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"
