"""How many ways to split each row's keys, so that a small batch still fills the GPU."""

from ptxwheel.devices import Device
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import Architecture, architecture_of
from ptxwheel.fattn.planning.plan import (
    tile_rows_of,
    unsplit_blocks,
    visible_keys,
)
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile

_BLOCKS_PER_MULTIPROCESSOR = (0.25, 0.5, 1, 2, 3, 4, 6, 8)
_PARTIAL_ITEM_SIZE = 4


def splits_for(call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, device: Device) -> int:
    constants = architecture_of(device.arch)
    visible, fill = visible_keys(call, queries, keys, tile), 1.0
    if call.window_right < UNLIMITED and visible == keys.usual:
        fill -= min(max(queries.usual - tile.rows, 0), visible) / visible / 2
    if call.ragged_keys and call.batch > 1:
        fill /= 2  # the lengths are on the device, and a batch is seldom full
    tile_bytes = tile.keys * (call.k_row.nbytes + (0 if keys.v_in_k else call.v_row.nbytes))
    return choose_splits(
        constants,
        work_items=unsplit_blocks(call, queries, tile, tile_rows_of(call, queries, tile, constants)),
        key_tiles=ceil_div(visible, tile.keys),
        fill=fill,
        partial_tiles=queries.output_rows(call) * call.v_size * _PARTIAL_ITEM_SIZE / tile_bytes,
        multiprocessors=device.multiprocessors,
        residents=tile.residents,
    )


def split_counts(work_items: int, key_tiles: int, multiprocessors: int) -> list[int]:
    """The counts that are worth comparing, in rising order. Each gives the GPU a round number of blocks."""
    counts = [1]
    for blocks in _BLOCKS_PER_MULTIPROCESSOR:
        most = min(int(blocks * multiprocessors) // work_items, key_tiles)
        if most > counts[-1]:
            # The fewest splits that keep the longest split this short.
            fewest = ceil_div(key_tiles, ceil_div(key_tiles, most))
            if fewest > counts[-1]:
                counts.append(fewest)
    return counts


def choose_splits(
    constants: Architecture,
    *,
    work_items: int,
    key_tiles: int,
    fill: float,
    partial_tiles: float,
    multiprocessors: int,
    residents: int,
) -> int:
    """The count with the least estimated time.

    `work_items` is the number of blocks when nothing is split, and `key_tiles` the length of the longest.
    `fill` is their mean length as a share of the longest. `partial_tiles` is the size of one split's partial
    results, measured in tiles of K and V.
    """

    def cost(splits: int) -> float:
        blocks = ceil_div(work_items * splits, multiprocessors)
        load = max(blocks * fill, constants.lone_block_slowdown if residents > 1 else 1.0)
        attention = load * ceil_div(key_tiles, splits) + ceil_div(blocks, residents) * constants.block_cost
        traffic = 2 * splits * partial_tiles / multiprocessors  # partial results are written and then read
        return attention + constants.merge_cost + traffic if splits > 1 else attention

    best, least = 1, cost(1)
    for splits in split_counts(work_items, key_tiles, multiprocessors)[1:]:
        if (estimate := cost(splits)) * constants.least_split_gain < least:
            best, least = splits, estimate
    return best
