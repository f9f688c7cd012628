"""Checks the length and strides of q, and of `out` if it is given.

Every prompt brings new ones, so this avoids loops and objects.
"""

from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.layout import MAX_COUNT, MAX_LENGTH, ArrayLayout, Strides, require_at_most
from ptxwheel.fattn.integers import VECTOR_BYTES, ceil_div

_ITEM_BYTES, _LSE_BYTES = 2, 4
_MOST_OUTPUT_ROWS = MAX_COUNT // 2


class Queries:
    """q and the results as [batch, rows, heads, head size], with a batch of 1 and no stride if packed."""

    rows: int
    output_rows: int  # tokens times heads
    longest: int | None  # the caller's `max_seqlen_q`
    # The lengths of a sequence to plan for. They steer only speed, so a wrong estimate changes no result.
    mean: int
    usual: int
    strides: Strides
    out_strides: Strides
    lse_strides: Strides
    out_shape: tuple[int, ...]  # in the caller's layout
    lse_shape: tuple[int, ...] | None  # None unless the caller asked for it
    strided: bool  # q's rows cannot be read 16 bytes at a time
    out_strided: bool


def check_queries(call: Call, q: ArrayView, out: ArrayView | None, longest: int | None) -> Queries:
    """The types, the batch, the heads and the head size must be those that `call` was made with."""
    shape, packed = q.shape, call.packed_q
    if len(shape) != 4 - packed:
        call.require_query_shape(ArrayLayout.of(q, "q"))  # raises
    batch, rows, heads = call.q_batch, shape[-2 if call.heads_first else -3], call.heads
    queries = Queries()
    queries.rows = queries.mean = queries.usual = rows
    queries.longest = longest
    queries.output_rows = output_rows = batch * rows * heads
    if rows > MAX_LENGTH or output_rows > _MOST_OUTPUT_ROWS:
        require_at_most(rows, MAX_LENGTH, "q's length")
        require_at_most(output_rows, _MOST_OUTPUT_ROWS, "q's number of tokens times heads")
    queries.strides, queries.strided = _strides_of(q, call, rows, call.heads_first)

    size = call.v_size
    row_bytes = size * _ITEM_BYTES
    batch_rows = rows * heads if batch > 1 else 0
    if call.out_heads_first:
        queries.out_shape = batch, heads, rows, size
        queries.out_strides = batch_rows * row_bytes, row_bytes, rows * row_bytes, _ITEM_BYTES
    else:
        queries.out_shape = (rows, heads, size) if packed else (batch, rows, heads, size)
        queries.out_strides = batch_rows * row_bytes, heads * row_bytes, row_bytes, _ITEM_BYTES
    queries.out_strided = False
    queries.lse_strides = batch_rows * _LSE_BYTES, _LSE_BYTES, rows * _LSE_BYTES, 0
    queries.lse_shape = (batch, heads, rows)[packed:] if call.returns_lse else None
    if out is not None:
        _check_out(call, queries, out)

    if packed:
        queries.mean = queries.usual = ceil_div(rows, call.batch or 1)
        if longest is not None and 2 * longest >= rows:
            queries.usual = min(longest, rows)  # one long prefill among many decodes is most of the work
    return queries


def _check_out(call: Call, queries: Queries, out: ArrayView) -> None:
    if out.shape != queries.out_shape:
        call.require_out_shape(ArrayLayout.of(out, "out"), queries.out_shape)  # raises
    dense = queries.out_strides
    queries.out_strides, queries.out_strided = _strides_of(out, call, queries.rows, call.out_heads_first)
    if queries.out_strides != dense:
        ArrayLayout.of(out, "out").require_writable()


def _strides_of(view: ArrayView, call: Call, rows: int, heads_first: bool) -> tuple[Strides, bool]:
    """The strides, which are 0 for a dimension of one element, and whether rows are not whole vectors."""
    if call.packed_q:
        by_batch = 0
        by_row, by_head, by_column = view.strides
    elif heads_first:
        by_batch, by_head, by_row, by_column = view.strides
    else:
        by_batch, by_row, by_head, by_column = view.strides
    by_batch = by_batch * _ITEM_BYTES if call.q_batch > 1 else 0
    by_row = by_row * _ITEM_BYTES if rows > 1 else 0
    by_head = by_head * _ITEM_BYTES if call.heads > 1 else 0
    # The OR of the address and the outer strides is misaligned if any one of them is.
    strided = by_column != 1 or (view.pointer | by_batch | by_row | by_head) % VECTOR_BYTES != 0
    return (by_batch, by_row, by_head, by_column * _ITEM_BYTES), strided
