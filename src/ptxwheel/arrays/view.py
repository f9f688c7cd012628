"""The one description of an array that the rest of ptxwheel sees."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ptxwheel.errors import ArgumentError

ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "complex64": 8,
    "complex128": 16,
}


class ArrayView(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str  # NumPy's name for it, or "bfloat16"
    device: int
    owner: object  # keeps the memory alive


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def byte_count(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * ITEM_SIZES[dtype]


def element_strides(byte_strides: Sequence[int], item_size: int, name: str) -> tuple[int, ...]:
    if any(stride % item_size for stride in byte_strides):
        raise ArgumentError(
            f"{name} has strides of {tuple(byte_strides)} bytes, which are not whole elements: copy it"
        )
    return tuple(stride // item_size for stride in byte_strides)
