"""Checks the shape and strides of a mask, raw or prepared. Like k's, they may be new in every call."""

from collections.abc import Sequence

from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.layout import FLOAT_TYPES, MAX_COUNT, ArrayLayout, Strides, require_at_most
from ptxwheel.fattn.check.queries import Queries
from ptxwheel.fattn.integers import VECTOR_BYTES
from ptxwheel.fattn.prepared_mask import CELL, SPARSE_TYPE, prepared_layout


class Mask:
    shape: tuple[int, ...]  # [batch, heads, queries, keys], as the caller sees it
    strides: Strides  # 0 in each dimension that broadcasts
    # `classify` adds the rest, which a call that reads the mask as it is does without.
    stored_shape: tuple[int, ...]  # 1 in each expanded dimension
    class_strides: Strides
    cells: int
    is_sparse = False

    def classify(self) -> "Mask":
        """Lay out one class for each cell of the mask."""
        batch, heads, rows, columns = self.shape
        if batch and heads and rows and columns:
            by_batch, by_row, by_head, by_column = self.strides
            batch, heads = batch if by_batch else 1, heads if by_head else 1
            rows, columns = rows if by_row else 1, columns if by_column else 1
        self.stored_shape = batch, heads, rows, columns
        rows, columns = -(-rows // CELL), -(-columns // CELL)
        self.class_strides = _dense_strides(batch, heads, rows, columns, 1 if columns > 1 else 0)
        self.cells = batch * heads * rows * columns
        return self


def check_raw_mask(view: ArrayView) -> Mask:
    """The mask's type has been checked already."""
    shape, strides = view.shape, view.strides
    if len(shape) != 4:
        shape, strides = _four_dimensions(shape), (0, 0, 0, 0, *strides)[-4:]
    batch, heads, rows, columns = shape
    by_batch, by_head, by_row, by_column = strides
    item = ITEM_SIZES[view.dtype]
    by_column = by_column * item if columns > 1 else 0
    if abs(by_column) > MAX_COUNT:
        require_at_most(abs(by_column), MAX_COUNT, "The stride in bytes between mask's keys")
    mask = Mask()
    mask.shape = batch, heads, rows, columns
    mask.strides = (
        by_batch * item if batch > 1 else 0,
        by_row * item if rows > 1 else 0,
        by_head * item if heads > 1 else 0,
        by_column,
    )
    return mask


def check_prepared_mask(given: Sequence[int], values: ArrayView, classes: ArrayView, name: str) -> Mask:
    """Check that a prepared mask's buffers can hold a mask of this shape."""
    shape = batch, heads, rows, columns = _four_dimensions(given)
    if batch < 0 or heads < 0 or rows < 0 or columns < 0:
        raise ArgumentError(
            f"{name} is a prepared mask of shape {list(given)}: use prepare_mask's own shape."
        )
    if values.dtype == SPARSE_TYPE:
        return _check_sparse_mask(shape, values, classes, name)
    (value_count,), (class_count,) = prepared_layout(shape)
    _check_buffer(values, name, FLOAT_TYPES, value_count, VECTOR_BYTES, shape)
    _check_buffer(classes, name, ("uint8",), class_count, 1, shape)
    item = ITEM_SIZES[values.dtype]
    by_row = -(-columns // CELL) * CELL * item
    mask = Mask()
    mask.shape = shape
    mask.strides = _dense_strides(batch, heads, rows, by_row, item if columns > 1 else 0)
    return mask.classify()


def _check_sparse_mask(shape: tuple[int, ...], bits: ArrayView, index: ArrayView, name: str) -> Mask:
    """The index begins with the start of each line: for each plane, its rows of cells, then its columns."""
    batch, heads, rows, columns = shape
    rows, columns = -(-rows // CELL), -(-columns // CELL)
    _check_buffer(bits, name, (SPARSE_TYPE,), 0, VECTOR_BYTES, shape)
    _check_buffer(index, name, (SPARSE_TYPE,), batch * heads * (rows + columns) + 1, VECTOR_BYTES, shape)
    item = ITEM_SIZES[SPARSE_TYPE]
    by_batch, _, by_head, _ = _dense_strides(batch, heads, rows + columns, item, 0)
    mask = Mask()
    mask.shape = mask.stored_shape = shape
    mask.strides, mask.class_strides = (0, 0, 0, 0), (by_batch, item, by_head, rows * item)
    mask.cells, mask.is_sparse = 0, True
    return mask


def fit_mask(
    call: Call, mask: Mask, given: Queries, capacity: int, max_seqlen_k: int | None
) -> tuple[int, int]:
    """Check that the mask covers the call. Returns the most queries and keys that a sequence can have."""
    batch, heads, rows, columns = mask.shape
    queries = given.rows
    if mask.is_sparse and (rows == 1 < queries or columns == 1 < capacity):
        raise ArgumentError(
            f"mask has shape {list(mask.shape)}, and a sparse mask does not broadcast over queries or keys: "
            f"make it for {queries} and {capacity}."
        )
    if (batch == 1 or batch == call.batch) and (heads == 1 or heads == call.heads):
        if (rows == 1 or rows == queries) and (columns == 1 or columns == capacity):
            return queries, capacity
        planes_fit = True
    else:
        planes_fit = False

    # Where only the device knows the lengths, a mask need only cover the longest that the caller names.
    wanted, fits, hint = [call.batch, call.heads], planes_fit, ""
    for size, full, longest, ragged, letter in (
        (rows, queries, given.longest, call.packed_q, "q"),
        (columns, capacity, max_seqlen_k, call.packed_k or "kv_lengths" in call.arrays, "k"),
    ):
        wanted.append(min(full, longest) if ragged and longest is not None else full)
        if not (size in (1, full) or (ragged and size >= wanted[-1])):
            fits = False
            if ragged and longest is None:
                hint += f" If it covers the longest sequence, pass that length as max_seqlen_{letter}."
    if not fits:
        raise ArgumentError(
            f"mask has shape {list(mask.shape)}, which does not broadcast to "
            f"[batch, heads, queries, keys] = {wanted}.{hint}"
        )
    return queries if rows == 1 else min(queries, rows), capacity if columns == 1 else min(capacity, columns)


def _four_dimensions(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) > 4:
        raise ArgumentError(f"mask has shape {list(shape)}: the most is [batch, heads, queries, keys].")
    return (1, 1, 1, 1, *shape)[-4:]


def _dense_strides(batch: int, heads: int, rows: int, by_row: int, by_column: int) -> Strides:
    by_head = rows * by_row
    return (
        heads * by_head if batch > 1 else 0,
        by_row if rows > 1 else 0,
        by_head if heads > 1 else 0,
        by_column,
    )


def _check_buffer(
    view: ArrayView, name: str, dtypes: tuple[str, ...], count: int, alignment: int, shape: tuple[int, ...]
) -> None:
    if view.dtype not in dtypes or len(view.shape) != 1:
        ArrayLayout.of(view, name).require_type(*dtypes).require_shape("elements", [None])
    size = view.shape[0]
    if size < count:
        raise ArgumentError(
            f"{name} has room for {size:,} elements, and a mask of shape {list(shape)} "
            f"needs {count:,}: prepare the largest mask first, and pass that as out=."
        )
    if view.pointer % alignment or (view.strides[0] != 1 and size > 1):
        raise ArgumentError(
            "A prepared mask's buffers must be contiguous and aligned: use prepare_mask's own."
        )
