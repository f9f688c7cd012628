"""Decision diagrams, which hold what something is for every combination of JIT-time constants at once.

A diagram is a plain number or None where no constant matters, and otherwise a fork on one constant. Equal
diagrams are the same object, so comparing them is quick.
"""

import operator
from collections.abc import Callable
from typing import Any

# Attention's largest function takes a quarter of this.
_MOST_STEPS = 100_000


class TooManyCombinationsError(Exception):
    """The diagrams grow too large to be worth their time."""


class Fork:
    __slots__ = ("constant", "ways")

    def __init__(self, constant: int, ways: tuple["Diagram", ...]) -> None:
        self.constant = constant
        """Its number. The forks below this one have higher numbers."""
        self.ways = ways
        """One for each of its values."""


Diagram = Fork | int | None


class Diagrams:
    """Makes the diagrams of one analysis. A condition is one whose ends are all 0 or 1."""

    def __init__(self) -> None:
        self._forks: dict[tuple[int, tuple[Diagram, ...]], Fork] = {}
        self._combined: dict[tuple[object, tuple[Diagram, ...]], Diagram] = {}

    def fork(self, constant: int, ways: tuple[Diagram, ...]) -> Diagram:
        if ways.count(ways[0]) == len(ways):
            return ways[0]
        return self._forks.get((constant, ways)) or self._forks.setdefault(
            (constant, ways), Fork(constant, ways)
        )

    def combine(self, function: Callable[..., Any], *diagrams: Diagram) -> Diagram:
        """The diagram of what `function` gives for their ends."""
        key = function, diagrams
        if key not in self._combined:
            if forks := [each for each in diagrams if type(each) is Fork]:
                self._combined[key] = self._split(function, diagrams, min(forks, key=_CONSTANT))
            else:
                self._combined[key] = function(*diagrams)
        return self._combined[key]

    def both(self, a: Diagram, b: Diagram) -> Diagram:
        return a if a == 0 or b == 1 or a is b else b if b == 0 or a == 1 else self.combine(min, a, b)

    def either(self, a: Diagram, b: Diagram) -> Diagram:
        return a if a == 1 or b == 0 or a is b else b if b == 1 or a == 0 else self.combine(max, a, b)

    def _split(self, function: Callable[..., Any], diagrams: tuple[Diagram, ...], first: Fork) -> Diagram:
        if len(self._combined) > _MOST_STEPS:
            raise TooManyCombinationsError
        constant, count = first.constant, len(first.ways)
        rows = [
            each.ways if type(each) is Fork and each.constant == constant else (each,) * count
            for each in diagrams
        ]
        return self.fork(constant, tuple([self.combine(function, *ways) for ways in zip(*rows, strict=True)]))


_CONSTANT = operator.attrgetter("constant")
