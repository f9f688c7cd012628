"""How many ways to split each row's keys, so that a small batch still fills the GPU."""

from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import Architecture, architecture_of
from ptxwheel.fattn.planning.plan import TOTAL_FLOATS, Splits, tile_rows_of, unsplit_blocks, visible_keys
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile

_BLOCKS_PER_MULTIPROCESSOR = (0.25, 0.5, 1, 2, 3, 4, 6, 8)
_QUERY_ITEM_SIZE, _PARTIAL_ITEM_SIZE = 2, 4
_SHORTEST_PLANNED_SHARE = 15 / 16  # a plan also serves lengths this much shorter

# A cluster lies within one of about eight groups of multiprocessors (GPCs), whose sizes are even and differ.
# So pairs reach every multiprocessor, and larger clusters about this share: on an H100, 120 of 132.
_GROUPS, _SHARE_REACHED = 8, {1: 1.0, 2: 1.0, 4: 0.91, 8: 0.75}


class Work(NamedTuple):
    """What there is to split. Sizes are measured in tiles of K and V."""

    items: int  # the number of blocks when nothing is split
    key_tiles: int  # of the longest item
    fill: float  # the items' mean length, as a share of the longest
    query_tiles: float  # Q, which every split reads again
    partial_tiles: float  # one split's results


class Room(NamedTuple):
    """Where a tile's blocks can run."""

    multiprocessors: int
    residents: int
    largest_cluster: int  # that the tile's module can merge in

    @property
    def clusters(self) -> list[int]:
        """The sizes worth trying. A small GPU, or a part of one, may refuse a large cluster."""
        most = min(self.largest_cluster, max(2, self.multiprocessors // _GROUPS))
        return [size for size in _SHARE_REACHED if size <= most]

    def reached_by(self, cluster: int) -> int:
        return int(self.multiprocessors * _SHARE_REACHED[cluster])


def work_of(call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, device: Device) -> Work:
    visible, fill = visible_keys(call, queries, keys, tile), 1.0
    if call.window_right < UNLIMITED and visible == keys.usual:
        fill -= min(max(queries.usual - tile.rows, 0), visible) / visible / 2
    if call.ragged_keys and call.batch > 1:
        fill /= 2  # the lengths are on the device, and a batch is seldom full
    tile_bytes = tile.keys * (call.k_row.nbytes + (0 if keys.v_in_k else call.v_row.nbytes))
    rows, tiling = queries.output_rows(call), tile_rows_of(call, queries, tile, architecture_of(device.arch))
    return Work(
        items=unsplit_blocks(call, queries, tile, tiling),
        key_tiles=ceil_div(visible, tile.keys),
        fill=fill,
        query_tiles=rows * call.qk_size * _QUERY_ITEM_SIZE / tile_bytes,
        partial_tiles=rows * (call.v_size + TOTAL_FLOATS) * _PARTIAL_ITEM_SIZE / tile_bytes,
    )


def given_splits(count: int, room: Room, most_in_cluster: int = 2) -> Splits:
    """Pairs suit any grid. So the batch does not decide the cluster, nor the bits of a sequence's result."""
    sizes = range(1, min(most_in_cluster, room.largest_cluster) + 1)
    return Splits(count, max(size for size in sizes if count % size == 0))


def split_choices(items: int, key_tiles: int, room: Room) -> list[list[Splits]]:
    """Those worth comparing: for each round number of blocks, in rising order, the ways to get it."""
    choices, seen = [[Splits()]], {(1, 1)}
    reaches = [(cluster, room.reached_by(cluster)) for cluster in room.clusters]
    for blocks in _BLOCKS_PER_MULTIPROCESSOR:
        ways = []
        for cluster, reach in reaches:
            count = min(int(blocks * reach) // items, key_tiles) // cluster * cluster
            if cluster == 1 < count:
                count = ceil_div(key_tiles, ceil_div(key_tiles, count))  # the fewest that are as short
            # Where blocks share a multiprocessor, a cluster must save the second launch.
            if count and (blocks <= 1 or cluster in (1, count)) and (count, cluster) not in seen:
                seen.add((count, cluster))
                ways.append(Splits(count, cluster))
        if ways:
            choices.append(ways)
    return choices


def choose_splits(work: Work, room: Room, constants: Architecture) -> Splits:
    """Those with the least estimated time."""

    def cost(splits: Splits) -> float:
        blocks = ceil_div(work.items * splits.blocks, room.reached_by(splits.cluster))
        load = max(blocks * work.fill, 1.0)
        # Only a block's later tiles gain from a neighbour, since all blocks wait for their first at once.
        later_load = max(load, constants.lone_block_slowdown) if room.residents > 1 else load
        total = load + later_load * (ceil_div(work.key_tiles, splits.blocks) - 1)
        total += ceil_div(blocks, room.residents) * constants.block_cost
        if splits.cluster > 1:
            total += splits.cluster * constants.cluster_cost
        if splits.partials > 1:  # they are written and then read
            total += constants.merge_cost + 2 * splits.partials * work.partial_tiles / room.multiprocessors
        return total

    best, least = Splits(), cost(Splits())
    for ways in split_choices(work.items, work.key_tiles, room)[1:]:
        estimate, splits = min((cost(way), way) for way in ways)
        if estimate * constants.least_split_gain < least:
            best, least = splits, estimate
    return _spread(best, work, room, constants)


def _spread(splits: Splits, work: Work, room: Room, constants: Architecture) -> Splits:
    """Give idle multiprocessors a split each, while that adds little to what the call reads."""
    if splits.blocks == 1 or splits.cluster > 1:
        return splits
    cache_tiles = work.items * work.key_tiles * work.fill * _SHORTEST_PLANNED_SHARE
    affordable = int(constants.spread_reads * cache_tiles / (work.query_tiles + work.partial_tiles))
    return Splits(max(min(affordable, room.multiprocessors // work.items, work.key_tiles), splits.blocks))
