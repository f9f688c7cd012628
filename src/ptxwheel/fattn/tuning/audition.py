"""Has a child process check and time an add-on module. The tuner's own process never launches one."""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ptxwheel.devices import DeviceId
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.tuning.model import Model, Shape
from ptxwheel.supervision import supervise

FAILURES = ("wrong", "error", "crashed", "hung")
_CHILD = "ptxwheel.selftest.audition"  # it runs the self-test's checks, which lie above this package


class Audition(NamedTuple):
    """What the child is asked to do."""

    device: DeviceId
    arch: str
    target: str
    model: Model
    shape: Shape
    module: str
    rival: Choice
    """The fastest of the usual kernels."""
    passed_seals: frozenset[str]
    """Of code that has passed the float64 checks in this run, and need not repeat them."""
    seconds: float


class Verdict(NamedTuple):
    module: str
    outcome: str
    """One of FAILURES, "unavailable" where it cannot be tried, "slower" or "faster"."""
    message: str = ""
    plan: Plan | None = None
    cost: float = 0.0
    rival_cost: float = 0.0
    seal: str = ""


def hold(audition: Audition) -> Verdict:
    """The child answers with the name of each step that it begins, and then with its verdict."""
    if getattr(sys, "frozen", False):  # its executable would run the program again
        return Verdict(
            audition.module, "unavailable", "A frozen program cannot start the process that checks it."
        )
    with tempfile.TemporaryDirectory(prefix="ptxwheel-tune-", ignore_cleanup_errors=True) as folder:
        request, answers = Path(folder, "request"), Path(folder, "answers")
        request.write_bytes(pickle.dumps(audition))
        answers.touch()
        ending = supervise(_CHILD, [str(request), str(answers)], Path(folder, "log"), audition.seconds)
        given = ["starting", *_read(answers)]
    verdict = given[-1]
    if isinstance(verdict, Verdict) and (ending.status == 0 or verdict.outcome in FAILURES):
        return verdict
    step = verdict if isinstance(verdict, str) else "ending"
    return Verdict(audition.module, ending.outcome, f"While {step}: {ending.message}")


def answer(path: Path, step_or_verdict: str | Verdict) -> None:
    """It is in the file even if the process dies straight afterwards."""
    with path.open("ab") as file:
        pickle.dump(step_or_verdict, file)


def _read(path: Path) -> Iterator[str | Verdict]:
    with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)
