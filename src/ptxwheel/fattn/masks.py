"""The prepared form of an explicit mask."""

import math
from dataclasses import dataclass
from typing import Any

from ptxwheel.fattn.integers import ceil_div

CELL = 64  # MASK_CELL in common/elements.cuh
_SLACK = 128  # values after the last row, since the widest tile may reach past it


@dataclass(eq=False)
class PreparedMask:
    """What `prepare_mask` returns: fp16 biases, and a class for each cell of 64 x 64. Both are flat."""

    values: Any
    classes: Any
    shape: tuple[int, ...]


def prepared_layout(mask_shape: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """The shapes of a prepared mask's float16 values and uint8 classes.

    There is a class for every row, so any mask whose values fit the buffer also has room for its classes.
    """
    *rows, columns = (1, *mask_shape)
    cells: int = math.prod(rows) * ceil_div(columns, CELL)
    return (cells * CELL + _SLACK,), (cells,)
