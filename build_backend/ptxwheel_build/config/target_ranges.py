"""Which targets of the matrix a module is built for."""

import operator
import re
from dataclasses import dataclass

from ptxwheel.errors import TargetError
from ptxwheel.targets import Target, parse_target, parse_targets

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = r"(>=|<=|!=|>|<)\s*([^\s,;<>!]*)"


@dataclass(frozen=True)
class _Range:
    """A target matches if it meets all `conditions`, and is one of `named` unless that is empty."""

    named: tuple[Target, ...]
    conditions: tuple[tuple[str, Target], ...]

    def __contains__(self, target: Target) -> bool:
        return (not self.named or any(_covers(name, target) for name in self.named)) and all(
            not _covers(bound, target)
            if sign == "!="
            else _ORDERINGS[sign](target.capability, bound.capability)
            for sign, bound in self.conditions
        )


@dataclass(frozen=True)
class TargetRanges:
    """The union of some ranges. The default holds every target."""

    ranges: tuple[_Range, ...] = (_Range((), ()),)

    def __contains__(self, target: Target) -> bool:
        return any(target in alternative for alternative in self.ranges)


def parse_ranges(value: object) -> TargetRanges:
    """Read ">=8.0", ">=9.0,<12.0", "9.0a", "9.0,!=9.0a", or a list of such alternatives."""
    items = value if isinstance(value, list) else [value]
    if not items:
        raise TargetError("The list of targets is empty. Leave the key out to build for every target.")
    return TargetRanges(tuple(_parse_range(str(item)) for item in items))


def _parse_range(text: str) -> _Range:
    conditions = tuple((sign, parse_target(bound)) for sign, bound in re.findall(_CONDITION, text))
    for sign, bound in conditions:
        if bound.suffix and sign != "!=":
            raise TargetError(
                f"{sign}{bound} has no meaning, since {bound} does not run on every later GPU. "
                f'List "{bound}" by itself, or compare with {bound.major}.{bound.minor}.'
            )
    rest = re.sub(_CONDITION, " ", text).replace("==", " ").strip(" ,;")
    return _Range(parse_targets(rest) if rest or not conditions else (), conditions)


def _covers(name: Target, target: Target) -> bool:
    """A plain name such as 9.0 also covers 9.0a. Otherwise a GPU that chooses 9.0a would lack the module."""
    return name == target or (not name.suffix and name.capability == target.capability)
