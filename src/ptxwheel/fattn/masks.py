"""Explicit masks: the prepared form, its class map, and the pass that makes both."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from ptxwheel import arrays
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.layout import FLOAT_TYPES, MAX_COUNT, Layout, require_at_most
from ptxwheel.fattn.parameters import Element, MaskSource, Strides, after_addresses, ceil_div
from ptxwheel.loader.kernel import Kernel, Request

MASK_TYPES = ("bool", *FLOAT_TYPES)
CELL = 64  # MASK_CELL in common/elements.cuh
_SLACK = 128  # values after the last row, for the widest tile to overhang


@dataclass(eq=False)
class PreparedMask:
    """What `prepare_mask` returns: fp16 biases, and a class for each cell of 64 x 64. Both are flat."""

    values: Any
    classes: Any
    shape: tuple[int, ...]


def prepared_layout(mask_shape: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """The shapes of a prepared mask's float16 values and uint8 classes.

    There are classes enough for a mask of one-row planes, so that any mask whose values fit also has room.
    """
    *rows, columns = (1, *mask_shape)
    cells: int = math.prod(rows) * ceil_div(columns, CELL)
    return (cells * CELL + _SLACK,), (cells,)


def check_mask(mask: Layout) -> Layout:
    """As [batch, heads, queries, keys]."""
    if len(mask.shape) > 4:
        raise ArgumentError(f"mask has shape {list(mask.shape)}: the most is [batch, heads, queries, keys].")
    mask = mask.require_type(*MASK_TYPES).padded_to(4)
    require_at_most(abs(mask.strides[3]), MAX_COUNT, "The stride in bytes between mask's keys")
    return mask


def collapsed(mask: Layout) -> Layout:
    """With one element in each expanded dimension."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(mask.shape, mask.strides, strict=True))
    return mask._replace(shape=tuple(sizes)) if 0 not in mask.shape else mask


def prepared_values(shape: tuple[int, ...], values: Layout, classes: Layout) -> Layout:
    """Check a prepared mask's buffers, and describe its values as [batch, heads, queries, keys]."""
    shape = (1,) * (4 - len(shape)) + tuple(shape)
    for buffer, (size,), dtype in zip(
        (values, classes), prepared_layout(shape), ("float16", "uint8"), strict=True
    ):
        buffer.require_type(dtype).require_shape("elements", [None])
        if buffer.shape[0] < size:
            raise ArgumentError(
                f"{buffer.name} has room for {buffer.shape[0]:,} elements, and a mask of shape {list(shape)} "
                f"needs {size:,}: prepare the largest mask first, and pass that as out=."
            )
    if not values.has_vector_rows or classes.strides[0] > 1:
        raise ArgumentError(
            "A prepared mask's buffers must be contiguous and aligned: use prepare_mask's own."
        )
    padded = Layout.contiguous("mask", (*shape[:3], ceil_div(shape[3], CELL) * CELL), "float16")
    return padded._replace(shape=shape, strides=(*padded.strides[:3], 2 * (shape[3] > 1)))


def class_layout(mask: Layout) -> Layout:
    batch, heads, rows, columns = mask.shape
    return Layout.contiguous(
        "classes", (batch, heads, ceil_div(rows, CELL), ceil_div(columns, CELL)), "uint8"
    )


def mask_strides(mask: Layout) -> Strides:
    batch, head, row, column = mask.strides
    return Strides(batch, row, head, column)


def classifier_request(dtype: str) -> Request:
    return "prepare_mask", {"MASK": Element[dtype]}


class Classifier:
    """The pass over masks of one layout."""

    def __init__(self, kernel: Kernel, mask: Layout) -> None:
        name, constants = classifier_request(mask.dtype)
        self.cells = math.prod(class_layout(mask).shape)
        require_at_most(self.cells, MAX_COUNT, f"The number of {CELL} x {CELL} cells in mask")
        sizes = kernel.info(name).exports
        self._launch = kernel.module(name, **constants).function(name).launch
        self._geometry = (self.cells, 1, 1), (sizes["threads"], 1, 1), sizes["shared_bytes"]
        _, heads, rows, columns = mask.shape
        source = MaskSource(strides=mask_strides(mask), heads=heads, rows=rows, columns=columns)
        self._fields = after_addresses(source)

    def run(self, mask: int, values: int, classes: int, stream: int) -> None:
        """Takes addresses. With `values` 0, it only classifies."""
        self._launch(struct.pack("3Q", mask, values, classes) + self._fields, *self._geometry, stream)


def prepare(kernel: Kernel, scope: arrays.Scope, mask: object, out: PreparedMask | None) -> PreparedMask:
    view = scope.view(mask, "mask")
    layout = collapsed(check_mask(Layout.of(view, "mask")))
    if out is None:
        values_shape, classes_shape = prepared_layout(layout.shape)
        values, classes = scope.empty(values_shape, "float16"), scope.empty(classes_shape, "uint8")
    elif isinstance(out, PreparedMask):
        # Not asked for as writable: the buffers are ours, even in a library whose arrays are immutable.
        values, classes = scope.view(out.values, "out"), scope.view(out.classes, "out")
        prepared_values(layout.shape, Layout.of(values, "out"), Layout.of(classes, "out"))
    else:
        raise ArgumentTypeError(f"out must be an earlier result of prepare_mask, not {type(out).__name__}.")
    Classifier(kernel, layout).run(view.pointer, values.pointer, classes.pointer, scope.stream)
    if out is None:
        return PreparedMask(scope.result(values), scope.result(classes), layout.shape)
    out.shape = layout.shape
    return out
