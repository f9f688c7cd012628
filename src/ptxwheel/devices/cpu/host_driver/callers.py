"""Finds the arrays behind the addresses that Python passed to a C function, so that their bounds are known.

On a GPU such an address is `x.data_ptr()`, and the same program must run here. The array is nearly always a
variable of the function that made the call, or of one just above it.
"""

import gc
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from ptxwheel.cpu.memory import Grant, region_of_array
from ptxwheel.devices.views import is_host_array

_FRAMES = 6
_DEPTH = 3  # as in `self.layers[0].weight`
_MOST_OBJECTS = 20_000


def grant_callers_arrays(grant: Grant, addresses: set[int]) -> None:
    """Add the arrays that hold any of `addresses`."""
    for array in _arrays_in_reach() if addresses else ():
        try:
            region = region_of_array(array, f"the caller's array of {list(array.shape)} {array.dtype}")
        except RuntimeError:  # a tensor with no storage
            continue
        # Views of one array share addresses, so the search goes on for the others.
        if any(region.begin <= address < region.end for address in addresses):
            grant.add(region, array)


def _arrays_in_reach() -> Iterator[Any]:
    objects = [
        value for frame in itertools.islice(_callers(), _FRAMES) for value in list(frame.f_locals.values())
    ]
    objects += [
        value for frame in itertools.islice(_callers(), 1) for value in list(frame.f_globals.values())
    ]
    seen: set[int] = set()
    for _ in range(2 * _DEPTH):  # an attribute may lie behind a __dict__
        inside: list[object] = []
        for each in objects[: _MOST_OBJECTS - len(seen)]:
            if id(each) in seen or issubclass(type(each), type | ModuleType | FunctionType | FrameType):
                continue
            seen.add(id(each))
            if is_host_array(each):
                yield each
            else:
                inside += gc.get_referents(each)
        objects = inside


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("ptxwheel", "contextlib"):
            yield frame
        frame = frame.f_back
