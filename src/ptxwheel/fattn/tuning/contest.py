"""Measures alternative plans for one call, and keeps those whose results agree with the first's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ptxwheel.fattn.planning.backward import BackwardPlan
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.tuning.bench import Bench
from ptxwheel.fattn.tuning.model import Shape

if TYPE_CHECKING:
    from ptxwheel.fattn.tuning.audition import Verdict

_LEAST_GAIN = 1.02  # a smaller one may be noise
_REMATCHES = 3

# Two plans round in different orders. This is four last places of the largest value in a row.
TOLERANCE = {"float16": 2**-8, "bfloat16": 2**-5}

P = TypeVar("P", bound=Plan | BackwardPlan)


def choice_of(plan: Plan | BackwardPlan) -> Choice:
    if isinstance(plan, Plan):
        return Choice.of(plan.tile, *plan.splits)
    return Choice(None, plan.tile.module, plan.tile.rows, plan.tile.stages, plan.splits, cluster=1)


class Measured(NamedTuple, Generic[P]):
    plan: P
    cost: float

    @property
    def choice(self) -> Choice:
        return choice_of(self.plan)

    def beats(self, other: "Measured[P]") -> bool:
        return self.cost * _LEAST_GAIN <= other.cost


class ShapeResult(NamedTuple, Generic[P]):
    shape: Shape
    default: Measured[P]  # the planner's own choice
    best: Measured[P]
    tried: int
    wrong: list[Choice]  # the alternatives whose results differed from the default's
    verdicts: "tuple[Verdict, ...]" = ()  # on the add-on modules that were tried

    @property
    def gain(self) -> float:
        return self.default.cost / self.best.cost


class Contest(ABC, Generic[P]):
    """A subclass says which alternatives to try."""

    def __init__(self, bench: Bench, calls: Sequence[Callable[[], Any]], shape: Shape) -> None:
        self._bench, self._calls, self._shape = bench, calls, shape
        self._measured: dict[Choice, Measured[P]] = {}
        self._wrong: list[Choice] = []
        self._expected: Sequence[Any] = ()

    def start(self, choice: Choice) -> Measured[P]:
        """Measure the choice whose result all others must agree with."""
        self._try(choice)
        (first,) = self._measured.values()
        return first

    @abstractmethod
    def _latest_plan(self) -> P: ...

    @abstractmethod
    def _agree(self, *results: Any) -> bool:
        """Whether they are close enough to `_expected`."""

    def _result(self, default: Measured[P]) -> ShapeResult[P]:
        best = self._ranking()[0]
        if best is not default and self._bench.is_timed:
            default, best = self._rematch(default, best)
        if not best.beats(default):
            best = default
        return ShapeResult(self._shape, default, best, len(self._measured) + len(self._wrong), self._wrong)

    def _ranking(self) -> list[Measured[P]]:
        return sorted(self._measured.values(), key=lambda each: each.cost)

    def _try(self, choice: Choice) -> None:
        if choice in self._measured:
            return
        plan, results = self._run(choice)
        taken = choice_of(plan)
        if taken in self._measured or taken in self._wrong:
            return
        self._expected = self._expected or results
        if not self._measured or self._agree(*results):
            self._measured[taken] = Measured(plan, self._bench.cost(self._calls, plan.grid))
        else:
            self._wrong.append(taken)

    def _run(self, choice: Choice) -> tuple[P, list[Any]]:
        self._bench.fattn.override(**choice._asdict())
        self._bench.scope.clear()
        results = [self._bench.take(view) for view in self._calls[0]()]
        return self._latest_plan(), results

    def _rematch(self, *rivals: Measured[P]) -> list[Measured[P]]:
        """Measure them again in turn, since a GPU's clock changes as it warms up."""
        costs = [[self._cost_again(each) for each in rivals] for _ in range(_REMATCHES)]
        return [each._replace(cost=min(own)) for each, *own in zip(rivals, *costs, strict=True)]

    def _cost_again(self, measured: Measured[P]) -> float:
        self._bench.fattn.override(**measured.choice._asdict())
        self._calls[0]()
        return self._bench.cost(self._calls, self._latest_plan().grid)
