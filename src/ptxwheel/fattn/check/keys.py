"""Checks the lengths and strides of k and v.

A cache that is sliced or concatenated brings new ones with every token, so this avoids loops and objects.
"""

from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.layout import MAX_LENGTH, ArrayLayout, Strides
from ptxwheel.fattn.integers import VECTOR_BYTES


class Keys:
    """k and v as [batch, rows, heads, head size]. The batch is the pages of a paged cache, or 1 if packed."""

    strides: Strides  # k's four and then v's
    batch: int
    rows: int
    sequences: int  # how many sequences the cache holds
    capacity: int  # the most keys that one of them can have
    strided: bool  # rows cannot be read 16 bytes at a time
    v_in_k: bool  # v is k's first columns


def check_keys(call: Call, k: ArrayView, v: ArrayView) -> Keys:
    """The types, the number of heads and v's head size must be those that `call` was made with."""
    k_shape, k_strides, v_shape, v_strides = k.shape, k.strides, v.shape, v.strides
    if call.keys_have_no_batch:
        k_shape, v_shape = (1, *k_shape), (1, *v_shape)
        k_strides, v_strides = (0, *k_strides), (0, *v_strides)
    try:
        if call.heads_first:
            batch, heads, rows, size = k_shape
            k_batch, k_head, k_row, k_column = k_strides
            v_batch, v_head, v_row, v_column = v_strides
            v_fits = v_shape == (batch, heads, rows, call.v_width)
        else:
            batch, rows, heads, size = k_shape
            k_batch, k_row, k_head, k_column = k_strides
            v_batch, v_row, v_head, v_column = v_strides
            v_fits = v_shape == (batch, rows, heads, call.v_width)
    except ValueError:  # the wrong number of dimensions
        v_fits = False
    if not (v_fits and size == call.k_width and rows <= MAX_LENGTH) or (
        batch != call.kv_batch and (call.kv_batch is not None or batch > MAX_LENGTH)
    ):
        call.require_key_shapes(ArrayLayout.of(k, "k"), ArrayLayout.of(v, "v"), call.kv_batch)  # raises

    # The stride of a dimension of one element is arbitrary, so it is replaced by that of a dense row.
    if batch < 2:
        k_batch = v_batch = size
    if rows < 2:
        k_row = v_row = size
    if heads < 2:
        k_head = v_head = size
    item, v_item = call.k_item_size, call.v_item_size
    keys = Keys()
    keys.strides = strides = (
        k_batch * item, k_row * item, k_head * item, k_column * item,
        v_batch * v_item, v_row * v_item, v_head * v_item, v_column * v_item,
    )  # fmt: skip
    keys.batch = keys.sequences = batch
    keys.rows = keys.capacity = rows
    if call.paging:
        keys.sequences, keys.capacity = call.paging.sequences, call.paging.capacity

    keys.v_in_k = call.v_may_be_in_k and strides[:4] == strides[4:]
    if not (batch and rows):
        keys.strided = False
    elif call.quantised:
        extents = batch, rows, heads
        keys.strided = not call.k_row.can_be_copied(k.pointer, extents, strides[:4]) or not (
            keys.v_in_k or call.v_row.can_be_copied(v.pointer, extents, strides[4:])
        )
    else:
        # The OR of the outer strides is misaligned if any one of them is.
        outer = (k_batch | k_row | k_head | v_batch | v_row | v_head) * item
        keys.strided = k_column != 1 or v_column != 1 or (outer | call.kv_misalignment) % VECTOR_BYTES != 0
    return keys
