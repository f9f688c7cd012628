"""What the planner decides, and how the rest of a plan follows from its tile and splits."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.devices import Device, Dimensions
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.layout import MAX_COUNT, require_at_most
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import Architecture, architecture_of
from ptxwheel.fattn.planning.shape import KeySummary
from ptxwheel.fattn.planning.tiles import Tile

TOTAL_FLOATS = 2  # beside a split's output row: its maximum score and its sum of weights


class Schedule(NamedTuple):
    """The plan's fields in the kernels' parameter block. common/work_item.cuh explains them."""

    packed_heads: int
    row_tiles: int
    splits: int
    key_ranges: int
    section_ranges: int
    work_items: int
    merge_teams: int
    tma_key_rows: int
    tma_output: bool


class Plan(NamedTuple):
    tile: Tile
    features: Features
    schedule: Schedule
    grid: Dimensions
    merge_grid: Dimensions | None  # None where the attention kernel writes the output itself
    partial_floats: int
    classifies_mask: bool
    counts_items: bool  # persistent blocks take their next work item from a counter


def packed_heads_for(call: Call, tile: Tile) -> int:
    """How many query heads share the rows of a tile."""
    return 1 if tile.family == "wgmma" else call.group


def unsplit_blocks(call: Call, tile: Tile) -> int:
    """About how many blocks have rows to work on, if the keys are not split."""
    packed_heads = packed_heads_for(call, tile)
    row_tiles = call.batch * ceil_div(call.mean_queries * packed_heads, tile.rows)
    return max(1, row_tiles * (call.heads // packed_heads) * ceil_div(call.v_size, tile.v_size))


def tma_key_rows(call: Call, tile: Tile) -> int:
    """The most keys that one copy can take without leaving a page."""
    return math.gcd(call.paging.page_size, tile.keys) if call.paging else tile.keys


def complete_plan(
    call: Call, keys: KeySummary, tile: Tile, splits: int, device: Device, merge: Mapping[str, int]
) -> Plan:
    """`merge` holds the merge module's exports."""
    constants, is_hopper = architecture_of(device.arch), tile.family == "wgmma"
    packed_heads = packed_heads_for(call, tile)
    key_ranges = splits * (call.heads // packed_heads)
    if call.packed_q:
        row_tiles = call.q_rows * packed_heads // tile.rows + call.batch
    else:
        row_tiles, key_ranges = ceil_div(call.q_rows * packed_heads, tile.rows), call.batch * key_ranges
    work_items = key_ranges * row_tiles if call.batch else 0
    require_at_most(work_items, MAX_COUNT // 2, "The number of tiles times splits")
    require_at_most(row_tiles * tile.rows, MAX_COUNT, "The number of rows in all tiles")

    range_bytes = ceil_div(max(keys.usual, 1), splits) * (call.qk_size + call.v_size) * call.kv_item_size
    kv_heads_in_l2 = max(device.l2_bytes // constants.l2_copies // range_bytes, 1)
    merges = splits > 1 or not call.out.has_vector_rows
    # Each row gets enough teams, a power of two, to have all of its splits in flight at once.
    merge_teams = min(1 << (ceil_div(splits, merge["splits_in_flight"]) - 1).bit_length(), merge["teams"])
    merge_blocks = ceil_div(call.output_rows, merge["teams"] // merge_teams)
    # With no work items, one block still has to clear the padding.
    blocks = max(min(work_items, device.multiprocessors) if is_hopper else work_items, 1)
    return Plan(
        tile=tile,
        features=call.features._replace(strided=call.features.strided or keys.strided, v_in_k=keys.v_in_k),
        schedule=Schedule(
            packed_heads=packed_heads,
            row_tiles=row_tiles,
            splits=splits,
            key_ranges=key_ranges,
            section_ranges=min(key_ranges, kv_heads_in_l2 * call.group // packed_heads),
            work_items=work_items,
            merge_teams=merge_teams,
            tma_key_rows=tma_key_rows(call, tile) if is_hopper else 0,
            tma_output=bool(tile.output_box_rows) and not merges and call.out.suits_tma,
        ),
        grid=(blocks, ceil_div(call.v_size, tile.v_size), 1),
        merge_grid=(merge_blocks, ceil_div(call.v_size, merge["columns"]), 1) if merges else None,
        partial_floats=splits * call.output_rows * (call.v_size + TOTAL_FLOATS) if merges else 0,
        classifies_mask=_classifying_pays(call, keys, constants),
        counts_items=blocks < work_items and _items_are_uneven(call),
    )


def _classifying_pays(call: Call, keys: KeySummary, constants: Architecture) -> bool:
    """The pass reads the whole mask once more, so it pays only in a long call, for a small or shared mask."""
    long = (
        call.usual_queries >= constants.classify_from_queries and keys.usual >= constants.classify_from_keys
    )
    return long and (keys.raw_mask_is_shared or call.features.mask is Element.bool)


def _items_are_uneven(call: Call) -> bool:
    bounded = call.features.lower_bound or call.window_right < UNLIMITED
    return bounded or call.features.mask is not Element.none or call.ragged_keys or call.packed_q
