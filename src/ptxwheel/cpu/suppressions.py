"""Lines of source whose known faults the CPU device lets pass."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from ptxwheel import environment
from ptxwheel.errors import ArgumentTypeError

if TYPE_CHECKING:
    from ptxwheel.cpu.sources import Source

Suppression = tuple[str, int]
_given: ContextVar[tuple[Suppression, ...]] = ContextVar("suppressions", default=())


@contextmanager
def suppress(*lines: str) -> Iterator[None]:
    """Let faults of bounds, ordering and undefined values pass at these lines of source.

    Each is "file:line", as a report gives it, and the file's folders may be left out. A read that is out of
    bounds then gives zero, and such a write is dropped.
    """
    for line in lines or [None]:
        if not isinstance(line, str):
            raise ArgumentTypeError(
                f'suppress takes one or more strings such as "scan.cu:42", not {line!r}.'
                + " Write * before a list of them." * isinstance(line, list | tuple | set)
            )
    token = _given.set((*_given.get(), *map(environment.parse_source_line, lines)))
    try:
        yield
    finally:
        _given.reset(token)


def active() -> tuple[Suppression, ...]:
    return (*_given.get(), *(environment.CPU_SUPPRESS.read() or ()))


@functools.lru_cache(maxsize=64)  # each launch asks
def ptx_lines(source: "Source", suppressions: tuple[Suppression, ...]) -> list[int]:
    """In ascending order."""
    return [
        line
        for lines, places in source.lines.runs()
        if any(
            row == place.line and _names_file(file, place.file)
            for place in places
            for file, row in suppressions
        )
        for line in lines
    ]


def _names_file(given: str, path: str) -> bool:
    """Either may have folders before it that the other lacks."""
    shorter, longer = sorted([given, path], key=len)
    return f"/{longer}".endswith(f"/{shorter}")
