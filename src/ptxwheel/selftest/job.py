"""What the supervisor asks of a child process, and the events that the child writes back."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ptxwheel.devices import DeviceId


class Job(NamedTuple):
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


def read_events(path: Path, kind: str) -> list[dict[str, Any]]:
    events = []
    for line in path.read_text(encoding="utf-8").splitlines():
        with suppress(ValueError):  # the process died in the middle of the line
            events.append(json.loads(line))
    return [event for event in events if event.pop("event") == kind]
