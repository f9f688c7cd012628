"""What the planner decides, and how the rest of a plan follows from its tile and splits."""

from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.devices import Device, Dimensions
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.layout import MAX_COUNT, require_at_most
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.architectures import Architecture, architecture_of
from ptxwheel.fattn.planning.summary import CallKind, KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile

_MOST_SCANNED_SEQUENCES = 1024  # whose boundaries each block reads for itself. A shader's reads any number
TOTAL_FLOATS = 2  # beside a split's output row: its maximum score and its sum of weights


class Splits(NamedTuple):
    """How many blocks share the keys of each row, and how many of them at a time merge in a cluster."""

    blocks: int = 1
    cluster: int = 1

    @property
    def partials(self) -> int:
        """The results for a second launch to merge, if there are several."""
        return self.blocks // self.cluster


class Schedule(NamedTuple):
    """The plan's fields in the kernels' parameter block. common/work_item.cuh explains them."""

    packed_heads: int
    row_tiles: int
    splits: int  # to the kernels, a cluster is one split
    key_ranges: int
    section_ranges: int
    work_items: int
    merge_teams: int
    tile_rows: int
    pairs_tiles: bool
    tma_key_rows: int
    tma_output: bool


class Plan(NamedTuple):
    """For a rounded number of queries. It serves fewer once `with_row_tiles` has cut its grid to size."""

    tile: Tile
    features: Features
    schedule: Schedule
    grid: Dimensions  # its z is one cluster
    merge_grid: Dimensions | None  # None where the attention kernel writes the output itself
    partial_floats: int
    classifies_mask: bool
    checks_order: bool  # a launch before it looks whether cu_seqlens_q is out of order
    counts_items: bool  # persistent blocks take their next work item from a counter
    # For tuning: the plan's place in a table, and what other numbers of splits would divide.
    kind: CallKind
    unsplit_blocks: int
    key_tiles: int

    @property
    def splits(self) -> Splits:
        return Splits(self.schedule.splits * self.grid[2], self.grid[2])

    def with_row_tiles(self, row_tiles: int) -> "Plan":
        schedule, (blocks, passes, cluster) = self.schedule, self.grid
        items = min(schedule.key_ranges * round_up(row_tiles, 1 + schedule.pairs_tiles), schedule.work_items)
        wanted = max(items // (1 + schedule.pairs_tiles), 1) * self.tile.blocks
        return self._replace(
            schedule=schedule._replace(row_tiles=row_tiles, work_items=items),
            grid=(min(wanted, blocks), passes, cluster),
        )


class RowTiling(NamedTuple):
    """How the queries and heads of a call are cut into tiles."""

    packed_heads: int  # query heads that share the rows of a tile
    tile_rows: int  # the rows of a tile that are used
    row_tiles: int  # of one sequence, or of all together if q is packed
    head_tiles: int

    @classmethod
    def of(cls, call: Call, queries: QuerySummary, tile: Tile, packed_heads: int) -> "RowTiling":
        # TMA loads all the packed heads of a query at once, so no query can straddle two tiles.
        tile_rows = tile.rows // packed_heads * packed_heads if tile.uses_tma else tile.rows
        row_tiles = count_row_tiles(call, queries.rows * packed_heads, tile_rows)
        return cls(packed_heads, tile_rows, row_tiles, call.heads // packed_heads)


def count_row_tiles(call: Call, rows: int, tile_rows: int) -> int:
    return rows // tile_rows + call.batch if call.packed_q else -(-rows // tile_rows)


def tile_rows_of(call: Call, queries: QuerySummary, tile: Tile, constants: Architecture) -> RowTiling:
    """The mma.sync tiles always pack a whole group of heads. With TMA, packing must save tiles."""
    if not tile.uses_tma:
        return RowTiling.of(call, queries, tile, call.group)
    counts = [count for count in range(1, min(call.group, tile.rows) + 1) if call.group % count == 0]
    counts = [count for count in counts if tile.query_box_rows % count == 0]
    return min(
        (RowTiling.of(call, queries, tile, count) for count in counts),
        key=lambda each: (
            each.row_tiles * each.head_tiles * (constants.least_packing_gain if each.packed_heads > 1 else 1)
        ),
    )


def unsplit_blocks(call: Call, queries: QuerySummary, tile: Tile, tiling: RowTiling) -> int:
    """About how many blocks have rows to work on, if the keys are not split."""
    row_tiles = call.batch * ceil_div(queries.mean * tiling.packed_heads, tiling.tile_rows)
    return max(1, row_tiles * tiling.head_tiles * ceil_div(call.v_size, tile.v_size))


def places_for(tile: Tile, device: Device) -> int:
    """The multiprocessors, or the pairs of them that a tile of two blocks takes."""
    return max(device.multiprocessors // tile.blocks, 1)


def visible_keys(call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile) -> int:
    """The most keys that one work item sees."""
    window = call.window_left + min(queries.usual, tile.rows) + call.window_right
    return max(1, min(keys.usual, window))


def features_of(call: Call, queries: QuerySummary, keys: KeySummary) -> Features:
    return call.features._replace(strided=queries.strided or keys.strided, v_in_k=keys.v_in_k)


def complete_plan(
    call: Call,
    queries: QuerySummary,
    keys: KeySummary,
    tile: Tile,
    division: Splits,
    device: Device,
    merge: Mapping[str, int],
) -> Plan:
    """`merge` holds the merge module's exports."""
    constants = architecture_of(device.arch)
    tiling, splits = tile_rows_of(call, queries, tile, constants), division.partials
    packed_heads, tile_rows, row_tiles, head_tiles = tiling
    key_ranges = splits * head_tiles * (1 if call.packed_q else call.batch)
    pairs_tiles = tile.uses_tma and splits == 1 and _pairing_pays(call, queries, keys, tile, tiling, device)
    work_items = key_ranges * round_up(row_tiles, 1 + pairs_tiles) if call.batch else 0
    require_at_most(work_items, MAX_COUNT // 2, "The number of tiles times splits")
    require_at_most(row_tiles * tile.rows, MAX_COUNT, "The number of rows in all tiles")

    range_bytes = ceil_div(max(keys.usual, 1), splits) * (call.k_row.nbytes + call.v_row.nbytes)
    kv_heads_in_l2 = max(device.l2_bytes // constants.l2_copies // range_bytes, 1)
    merges = splits > 1 or (queries.out_strided and division.cluster == 1)
    # Each row gets enough teams, a power of two, to have all of its splits in flight at once.
    merge_teams = min(1 << (ceil_div(splits, merge["splits_in_flight"]) - 1).bit_length(), merge["teams"])
    merge_blocks = ceil_div(queries.output_rows(call), merge["teams"] // merge_teams)
    places = places_for(tile, device)
    # With no work items, one block still has to clear the padding.
    blocks = max(min(work_items // (1 + pairs_tiles), places) if tile.uses_tma else work_items, 1)
    box_rows = tile.output_box_rows
    box_fits_heads = box_rows > 0 and max(box_rows, packed_heads) % min(box_rows, packed_heads) == 0
    features = features_of(call, queries, keys)
    return Plan(
        tile=tile,
        features=features,
        schedule=Schedule(
            packed_heads=packed_heads,
            row_tiles=row_tiles,
            splits=splits,
            key_ranges=key_ranges,
            section_ranges=min(key_ranges, kv_heads_in_l2 * call.group // packed_heads),
            work_items=work_items,
            merge_teams=merge_teams,
            tile_rows=tile_rows,
            pairs_tiles=pairs_tiles,
            tma_key_rows=tma.key_rows(call, tile) if tile.uses_tma else 0,
            tma_output=box_fits_heads and not merges and queries.out_suits_tma,
        ),
        grid=(blocks * tile.blocks, ceil_div(call.v_size, tile.v_size), division.cluster),
        merge_grid=(merge_blocks, ceil_div(call.v_size, merge["columns"]), 1) if merges else None,
        partial_floats=splits * queries.output_rows(call) * (call.v_size + TOTAL_FLOATS) if merges else 0,
        classifies_mask=_classifying_pays(call, queries, keys, constants),
        checks_order=call.packed_q and call.batch > _MOST_SCANNED_SEQUENCES and "order_threads" in merge,
        counts_items=blocks < work_items
        and not pairs_tiles
        and (_is_irregular(call) or call.window_right < UNLIMITED),
        kind=CallKind.of(call, queries, keys, features),
        unsplit_blocks=unsplit_blocks(call, queries, tile, tiling),
        key_tiles=ceil_div(visible_keys(call, queries, keys, tile), tile.keys),
    )


def _classifying_pays(call: Call, queries: QuerySummary, keys: KeySummary, constants: Architecture) -> bool:
    """The pass reads the whole mask once more, so it pays only in a long call, for a small or shared mask."""
    long = queries.usual >= constants.classify_from_queries and keys.usual >= constants.classify_from_keys
    return long and (keys.raw_mask_is_shared or call.features.mask is Element.bool)


def _is_irregular(call: Call) -> bool:
    """Whether anything but a bound on the right makes the work items differ in length."""
    return (
        call.features.lower_bound
        or call.features.mask is not Element.none
        or call.ragged_keys
        or call.packed_q
    )


def _pairing_pays(
    call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, tiling: RowTiling, device: Device
) -> bool:
    """Fixed pairs of long and short tiles need no counter, but leave some blocks idle in the last round."""
    key_ranges, places = call.batch * tiling.head_tiles, places_for(tile, device)
    is_causal = call.window_right == 0 and queries.rows <= keys.usual and not _is_irregular(call)
    if not is_causal or key_ranges * tiling.row_tiles <= places:
        return False
    tile_queries = tiling.tile_rows // tiling.packed_heads
    pair_cost = (2 * keys.usual - queries.rows + tile_queries) / tile.keys
    rounds = ceil_div(key_ranges * ceil_div(tiling.row_tiles, 2), places)
    idle_rounds = rounds - key_ranges * tiling.row_tiles / 2 / places
    return idle_rounds * pair_cost <= architecture_of(device.arch).counter_cost
