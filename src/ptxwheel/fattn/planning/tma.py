"""Which tensors the tensor memory accelerator (TMA) can move, as the wgmma and tcgen05 tiles need."""

import math

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import Keys
from ptxwheel.fattn.check.layout import Strides
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile

_STRIDE_LIMIT = 2**40
_ROW_STEP = 16  # pieces of a paged tile must keep the swizzle's alignment, and not be too many


def suits_queries(call: Call, rows: int, strides: Strides) -> bool:
    """Whether a tensor map can describe q or the output, given that its rows are whole vectors."""
    by_batch, by_row, by_head, _ = strides
    is_expanded = (not by_row and rows > 1) or (not by_head and call.heads > 1)
    is_expanded = is_expanded or (not by_batch and call.q_batch > 1)
    return not is_expanded and 0 <= by_batch | by_row | by_head < _STRIDE_LIMIT


def suits_keys(call: Call, keys: Keys) -> bool:
    """The same for k and v. It runs for every new length."""
    if keys.strided or call.quantised or not (keys.batch and keys.rows):
        return False
    k_batch, k_row, k_head, _, v_batch, v_row, v_head, _ = keys.strides
    # The OR of the strides is negative or too large if any one of them is.
    return 0 < k_batch | k_row | k_head | v_batch | v_row | v_head < _STRIDE_LIMIT and 0 not in keys.strides


def key_rows(call: Call, tile: Tile) -> int:
    """The most keys that one copy can take without leaving a page, or a block's share of the tile."""
    return math.gcd(call.paging.page_size, tile.keys) if call.paging else tile.keys // tile.blocks


def can_feed(call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile) -> bool:
    return keys.suits_tma and queries.suits_tma and key_rows(call, tile) % _ROW_STEP == 0
