"""Which tensors Hopper's tensor memory accelerator (TMA) can move, as the wgmma tiles need."""

import math

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import Keys
from ptxwheel.fattn.check.layout import ArrayLayout
from ptxwheel.fattn.planning.summary import KeySummary
from ptxwheel.fattn.planning.tiles import Tile

_STRIDE_LIMIT = 2**40
_ROW_STEP = 16  # pieces of a paged tile must keep the swizzle's alignment, and not be too many


def suits_array(array: ArrayLayout) -> bool:
    """Whether a tensor map can describe the array."""
    axes = zip(array.shape, array.strides, strict=True)
    return array.has_vector_rows and all(n == 1 or 0 < stride < _STRIDE_LIMIT for n, stride in axes)


def suits_keys(call: Call, keys: Keys) -> bool:
    """The same for k and v. It runs for every new length."""
    if keys.strided or call.quantised or not (keys.batch and keys.rows):
        return False
    k_batch, k_row, k_head, _, v_batch, v_row, v_head, _ = keys.strides
    # The OR of the strides is negative or too large if any one of them is.
    return 0 < k_batch | k_row | k_head | v_batch | v_row | v_head < _STRIDE_LIMIT and 0 not in keys.strides


def key_rows(call: Call, tile: Tile) -> int:
    """The most keys that one copy can take without leaving a page."""
    return math.gcd(call.paging.page_size, tile.keys) if call.paging else tile.keys


def can_feed(call: Call, keys: KeySummary, tile: Tile) -> bool:
    return keys.suits_tma and suits_array(call.q) and key_rows(call, tile) % _ROW_STEP == 0
