"""What launches on the CPU device did. These are counts, and say little about time on a GPU."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple


class Line(NamedTuple):
    kernel: str
    number: int
    opcode: str


@dataclass
class Counts:
    launches: int = 0
    instructions: int = 0
    """Each counts once for a warp, or once for each part of a warp that has diverged."""
    bank_conflicts: int = 0
    """Passes through shared memory beyond those that the accesses' widths need."""
    global_bytes_read: int = 0
    global_bytes_written: int = 0
    instructions_by_line: Counter[Line] = field(default_factory=Counter, repr=False)
    bank_conflicts_by_line: Counter[Line] = field(default_factory=Counter, repr=False)

    def add(self, other: "Counts") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


active: ContextVar[tuple[Counts, ...]] = ContextVar("active", default=())


@contextmanager
def counting() -> Iterator[Counts]:
    """Count the launches that this thread makes on the CPU device inside the block. Blocks may nest."""
    counts = Counts()
    token = active.set((*active.get(), counts))
    try:
        yield counts
    finally:
        active.reset(token)
