"""Which targets of the matrix a module is built for."""

import operator
import re
from dataclasses import dataclass

from ptxwheel.errors import TargetError
from ptxwheel.targets import VULKAN, Target, parse_target, parse_targets

_ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = r"(>=|<=|!=|>|<)\s*([^\s,;<>!]*)"
_CONCEIVABLE = frozenset(
    Target(major, minor, suffix) for major in range(3, 30) for minor in range(10) for suffix in ("", "a", "f")
)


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
    """The union of some ranges. The default holds every target of PTX."""

    ranges: tuple[_Range, ...] = (_Range((), ()),)

    def __contains__(self, target: Target) -> bool:
        return target != VULKAN and any(target in alternative for alternative in self.ranges)


def parse_ranges(value: object) -> TargetRanges:
    """Read ">=8.0", ">=9.0,<12.0", "9.0a", "9.0,!=9.0a", or a list of such alternatives."""
    items = value if isinstance(value, list) else [value]
    if not items:
        raise TargetError("The list of targets is empty. Leave the key out to build for every target.")
    union = TargetRanges(tuple(_parse_range(str(item)) for item in items))
    if len(items) > 1 and all(target in union for target in _CONCEIVABLE):
        joined = ",".join(map(str, items))
        raise TargetError(
            f'{items!r} matches every target, since any item may match. For all of them, write "{joined}".'
        )
    return union


def _parse_range(text: str) -> _Range:
    conditions = tuple((sign, parse_target(bound)) for sign, bound in re.findall(_CONDITION, text))
    for sign, bound in conditions:
        if bound.suffix and sign != "!=":
            raise TargetError(
                f"{sign}{bound} has no meaning, since {bound} does not run on every later GPU. "
                f'List "{bound}" by itself, or compare with {bound.major}.{bound.minor}.'
            )
    rest = re.sub(_CONDITION, " ", text).replace("==", " ").strip(" ,;")
    result = _Range(parse_targets(rest) if rest or not conditions else (), conditions)
    for target in (*result.named, *(bound for _, bound in conditions)):
        if target == VULKAN:
            raise TargetError(f"{VULKAN} is only for modules whose source is a .slang or .spv file.")
        if target not in _CONCEIVABLE:
            raise TargetError(f"{text!r} names {target}. Write a compute capability, such as 8.0 for 800.")
    # Each name must count for something, too.
    for part in [_Range((name,), conditions) for name in result.named] or [result]:
        if not any(target in part for target in _CONCEIVABLE):
            raise TargetError(
                f"{text!r} has parts that exclude each other, and a target must meet them all. "
                'Write alternatives as a list, as in ["7.5", ">=9.0"].'
            )
    return result


def _covers(name: Target, target: Target) -> bool:
    """A plain name such as 9.0 also covers 9.0a. Otherwise a GPU that chooses 9.0a would lack the module."""
    return name == target or (not name.suffix and name.capability == target.capability)
