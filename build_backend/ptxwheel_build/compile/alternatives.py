"""Chooses between the two texts of each PTXWHEEL_ASM_SINCE, which a compiler has left in its PTX."""

import bisect
import itertools
import re
from collections.abc import Collection, Iterable

from ptxwheel.targets import Target
from ptxwheel_build.errors import BuildError

_START = "PTXWHEEL_SINCE_"
_TEXT = r"((?:[^P]++|P(?!TXWHEEL_(?:SINCE_|ELSE|END)))*+)"
_ALTERNATIVES = re.compile(rf" {_START}([5-9]\d0|1\d\d0) {_TEXT}PTXWHEEL_ELSE {_TEXT}PTXWHEEL_END ")


def thresholds(ptx: str) -> set[int]:
    """The values of __CUDA_ARCH__ at which the text changes."""
    return {int(match[1]) for match in _ALTERNATIVES.finditer(ptx)}


def split_at(arches: Collection[int], targets: Iterable[Target]) -> list[list[Target]]:
    """Ascending targets, in groups that get the same text."""
    ordered = sorted(arches)
    return [
        list(group) for _, group in itertools.groupby(targets, lambda t: bisect.bisect(ordered, _arch(t)))
    ]


def chosen_for(target: Target, ptx: str) -> str:
    text = _ALTERNATIVES.sub(lambda match: match[2 if _arch(target) >= int(match[1]) else 3].rstrip(), ptx)
    if _START in text:
        raise BuildError(
            "PTXWHEEL_ASM_SINCE takes a number as __CUDA_ARCH__ has it, such as 900, and then two strings "
            "that hold no other PTXWHEEL_ASM_SINCE."
        )
    return text


def _arch(target: Target) -> int:
    return 100 * target.major + 10 * target.minor
