"""Whether strided arrays share memory. Views that interleave without touching do not."""

import functools
import math
from collections.abc import Iterable, Sequence

from ptxwheel import extents
from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.integers import ceil_div

# Ordinary views take a few steps. For strides that need more than this, assume the worst.
_MOST_STEPS = 20_000


def extent(view: ArrayView) -> tuple[int, int]:
    """The offsets from an array's pointer to its first byte and to just past its last."""
    (begin, end), item = extents.extent(0, view.shape, view.strides, 1), ITEM_SIZES[view.dtype]
    return begin * item, end * item


def danger_zones(written: ArrayView, read: Iterable[ArrayView]) -> list[tuple[int, int]]:
    """Each array that is read can overlap only if its pointer less the written one's is between these."""
    begin, end = extent(written)
    return [(begin - above, end - below) for below, above in map(extent, read)]


def require_apart(written: ArrayView, written_name: str, read: ArrayView, read_name: str) -> None:
    if overlap(written, read):
        raise ArgumentError(
            f"{written_name} is the same memory as {read_name}, wholly or in part, and {read_name} is still "
            f"being read when {written_name} is written: give {written_name} memory of its own."
        )


def overlap(first: ArrayView, second: ArrayView) -> bool:
    if 0 in first.shape or 0 in second.shape:
        return False
    # Walk up from the first array's lowest byte and down from the second's highest, and try to meet.
    distance = second.pointer + extent(second)[1] - 1 - (first.pointer + extent(first)[0])
    steps = []
    for view in (first, second):
        item = ITEM_SIZES[view.dtype]
        steps.append((1, item - 1))
        steps += [(abs(stride) * item, n - 1) for n, stride in zip(view.shape, view.strides, strict=True)]
    return _can_cover(distance, tuple(steps))


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two elements have one address."""
    if 0 in shape:
        return False
    axes = [(abs(stride), size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1]
    for index, (stride, most) in enumerate(axes):
        # The two elements first differ along this axis, and may differ either way along the later ones.
        later = axes[index + 1 :]
        distance = sum(step * count for step, count in later) - stride
        if _can_cover(distance, ((stride, most - 1), *((step, 2 * count) for step, count in later))):
            return True
    return False


@functools.lru_cache(256)
def _can_cover(distance: int, steps: Iterable[tuple[int, int]]) -> bool:
    """Whether some steps add up to `distance`. Each is (its length, how often it may be taken)."""
    counts: dict[int, int] = {}
    for length, count in steps:
        if length and count:
            counts[length] = counts.get(length, 0) + count
    lengths = sorted(counts, reverse=True)
    pending, budget = [(0, distance)], _MOST_STEPS
    while pending:
        level, left = pending.pop()
        if left == 0:
            return True
        if level == len(lengths) or left % math.gcd(*lengths[level:]):
            continue
        length = lengths[level]
        rest = sum(each * counts[each] for each in lengths[level + 1 :])
        choices = range(max(0, ceil_div(left - rest, length)), min(counts[length], left // length) + 1)
        budget -= len(choices)
        if budget < 0:
            return True
        pending += [(level + 1, left - taken * length) for taken in choices]
    return False
