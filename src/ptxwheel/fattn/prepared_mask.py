"""The prepared form of an explicit mask."""

import math
from typing import Any

from ptxwheel.fattn.integers import ceil_div

CELL = 64  # MASK_CELL in common/elements.cuh
SPARSE_TYPE = "int32"  # of both buffers of a sparse mask
_SLACK = 128  # values after the last row, since the widest tile may reach past it


class PreparedMask:
    """What `prepare_mask` returns: biases, and a class for each cell of 64 x 64. Both are flat.

    The biases have the mask's own type, or float16 if it was boolean. A sparse mask holds the bits of its
    mixed cells as `values`, and an index of its visible cells as `classes`.
    """

    def __init__(self, values: Any, classes: Any, shape: tuple[int, ...]) -> None:
        self.values, self.classes, self.shape = values, classes, shape

    def __repr__(self) -> str:
        return f"PreparedMask(values={self.values!r}, classes={self.classes!r}, shape={self.shape!r})"


PreparedMask.__module__ = "ptxwheel.fattn"  # pickles name it, and outlive any layout of ours


def prepared_types(mask_type: str) -> tuple[str, ...]:
    """The types that hold every value of such a mask. A new prepared mask has the first."""
    return ("float16", "bfloat16", "float32") if mask_type == "bool" else (mask_type, "float32")


def prepared_layout(mask_shape: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """The shapes of a prepared mask's values, of any type, and of its uint8 classes.

    There is a class for every row, so any mask whose values fit the buffer also has room for its classes.
    """
    *rows, columns = (1, *mask_shape)
    cells: int = math.prod(rows) * ceil_div(columns, CELL)
    return (cells * CELL + _SLACK,), (cells,)
