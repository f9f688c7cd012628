"""Says which pieces of a function are dead for given constants. `dead_code` works that out beforehand.

Using the answer takes no parser, so a first load need not import one.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

ANALYSIS = 1
"""Raise it on mending a fault in `dead_code` or `isolation`, so that what builds have stored is ignored."""

Choices = Mapping[str, Sequence[int | None]]
"""The values that each constant can take. None stands for any other, about which nothing is known."""


class Cuts(NamedTuple):
    """Condition 0 never holds, 1 always does, and the rest are `forks`."""

    choices: Choices = {}  # noqa: RUF012
    forks: Sequence[Sequence[int]] = ()
    """A constant's place in `choices`, then an earlier condition for each choice."""
    conditions: Sequence[int] = (1,)
    """When each piece is kept. A piece that the original text lacks has its condition's complement, `~n`."""

    def foresees(self, values: Mapping[str, int]) -> bool:
        """If not, `apply` is still right, but may leave dead code."""
        return all(values[name] in choices for name, choices in self.choices.items())

    def original(self, pieces: Sequence[str]) -> str:
        return "".join(piece for piece, n in zip(pieces, self.conditions, strict=True) if n >= 0)

    def apply(self, pieces: Sequence[str], values: Mapping[str, int]) -> str:
        """Each remaining line keeps its number."""
        ways = [
            each.index(values[name] if values[name] in each else None) for name, each in self.choices.items()
        ]
        holds = [False, True]
        for constant, *conditions in self.forks:
            holds.append(holds[conditions[ways[constant]]])
        return "".join(
            piece if holds[max(n, ~n)] else "\n" * piece.count("\n")
            for piece, n in zip(pieces, self.conditions, strict=True)
        )
