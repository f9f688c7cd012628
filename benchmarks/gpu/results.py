"""What a suite measured, and how that stands against the project's targets."""

import statistics
from dataclasses import dataclass, field

OURS = "ptxwheel"


@dataclass
class Row:
    case: str
    values: dict[str, float] = field(default_factory=dict)  # by contender
    ratios: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why a contender has no value
    failure: str | None = None  # why the whole row has none

    def compare(self, name, numerator, denominator):
        """Record a ratio, unless one of the two contenders did not run."""
        if numerator in self.values and denominator in self.values:
            self.ratios[name] = self.values[numerator] / self.values[denominator]

    def best(self, contenders, choose):
        """The contender whose value `choose`, min or max, picks."""
        return choose((each for each in contenders if each in self.values), key=self.values.get, default=None)


@dataclass
class Target:
    text: str
    measured: float | None
    met: bool


@dataclass
class Table:
    title: str
    unit: str
    rows: list[Row] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def require(self, ratio, *, least=None, most=None, mean=False, among=None):
        """A target for the worst row's ratio, or the geometric mean. A row that lacks the ratio misses it."""
        values = [row.ratios.get(ratio) for row in (self.rows if among is None else among)]
        if not values:  # none of these cases was chosen, or has had its turn
            return
        measured = None
        if None not in values:
            measured = (statistics.geometric_mean if mean else min if most is None else max)(values)
        met = measured is not None and (measured >= least if most is None else measured <= most)
        bound = f"≥ {least}" if most is None else f"≤ {most}"
        scope = f"geometric mean of {len(values)}" if mean else f"worst of {len(values)}"
        self.targets.append(Target(f"{ratio} {bound}, {scope}", measured, met))


def rows_where(rows, condition):
    """`rows` maps cases to their rows."""
    return [row for case, row in rows.items() if condition(case)]
