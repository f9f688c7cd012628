"""Runs a family in child processes under a time limit, so that a crash or a hang is a result."""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ptxwheel.devices import DeviceId
from ptxwheel.supervision import supervise

GOOD_OUTCOMES = ("passed", "skipped")
_LOG_CHARACTERS = 6000


class Job(NamedTuple):
    """What a child process is asked to do. It answers with events."""

    family: str
    device: DeviceId
    arch: str
    quick: bool
    seconds: float
    cache: str
    """A folder that is empty for a family's first process, and that its second one finds filled."""


def append_event(path: Path, kind: str, **fields: object) -> None:
    """A line of JSON, which is in the file even if the process dies straight afterwards."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"event": kind, **fields}) + "\n")


def _read_events(path: Path, kind: str) -> list[dict[str, Any]]:
    events = []
    for line in path.read_text(encoding="utf-8").splitlines():
        with suppress(ValueError):  # the process died in the middle of the line
            events.append(json.loads(line))
    return [event for event in events if event.pop("event") == kind]


class _Run(NamedTuple):
    checks: list[dict[str, Any]]
    loads: list[dict[str, Any]]
    log: str

    @property
    def outcome(self) -> str:
        outcomes = [check["outcome"] for check in self.checks]
        failures = [outcome for outcome in outcomes if outcome not in GOOD_OUTCOMES]
        return failures[-1] if failures else "passed" if "passed" in outcomes else "skipped"


def check_family(
    family: str, device: DeviceId, arch: str, *, quick: bool = False, seconds: float = 120.0
) -> dict[str, Any]:
    """Run the family with an empty cache and, if it passes, again from that cache. Returns its report."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="ptxwheel-selftest-", ignore_cleanup_errors=True) as folder:
        job = Job(family, device, arch, quick, seconds, folder)
        first = _run(job, Path(folder, "first"))
        cached = _run(job, Path(folder, "cached")) if first.outcome == "passed" else None
    last = cached or first
    return {
        "family": family,
        "outcome": last.outcome,
        "seconds": time.monotonic() - started,
        "checks": last.checks,
        "from_cache": cached is not None,
        "first_loads": first.loads,
        "cached_loads": cached.loads if cached else [],
        "log": "" if last.outcome in GOOD_OUTCOMES else last.log,
    }


def _run(job: Job, stem: Path) -> _Run:
    events, log = stem.with_suffix(".jsonl"), stem.with_suffix(".log")
    events.touch()
    ending = supervise("ptxwheel.selftest.child", [json.dumps(job._asdict()), str(events)], log, job.seconds)
    checks = _read_events(events, "check")
    if ending.status != 0 or not _read_events(events, "end"):
        starts, finished = _read_events(events, "start"), sum("target" in check for check in checks)
        subject = starts[-1] if len(starts) > finished else {"name": "outside any check", "dtype": None}
        checks.append(subject | {"outcome": ending.outcome, "message": ending.message})
    return _Run(checks, _read_events(events, "load"), log.read_text(errors="replace")[-_LOG_CHARACTERS:])
