"""Chooses the backward pass's module for a device. Every size comes from a module's exports."""

from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.planning.tiles import Exports

_MMA, _SIMT = "backward_mma_", "backward_simt"


class BackwardTile(NamedTuple):
    module: str
    rows: int
    keys: int
    dq_columns: int  # of the fp32 sums
    threads: int
    shared_bytes: int
    stages: int = 1  # how many tiles of Q and d_out shared memory holds
    column_passes: int = 1  # how many blocks share the columns of one work item


def choose_tile(
    exports: Exports, device: Device, features: Features, qk_size: int, v_size: int
) -> BackwardTile:
    """Of the narrowest tiles that take these heads and fit the device, the largest and deepest."""

    def merit(tile: BackwardTile) -> tuple[int, int, int]:
        sizes = exports[tile.module]
        return -sizes["qk_size"] - sizes["v_size"], tile.rows * tile.keys, tile.stages

    tiles = _mma_tiles(exports, features, qk_size, v_size)
    if fitting := [tile for tile in tiles if tile.shared_bytes <= device.shared_per_block]:
        return max(fitting, key=merit)
    if _SIMT not in exports:
        raise UnsupportedError(
            f"No backward module of this target fits heads of {qk_size}/{v_size} into the "
            f"{device.shared_per_block:,} bytes of shared memory of {device.name}. "
            f"Build the wheel with target {device.arch}."
        )
    sizes = exports[_SIMT]
    shape = sizes["tile_rows"], sizes["item_keys"], round_up(qk_size, sizes["panel_columns"])
    passes = ceil_div(max(qk_size, v_size), sizes["columns"])
    return BackwardTile(_SIMT, *shape, sizes["threads"], sizes["fixed_bytes"], column_passes=passes)


def _mma_tiles(exports: Exports, features: Features, qk_size: int, v_size: int) -> Iterator[BackwardTile]:
    for name in filter(lambda name: name.startswith(_MMA), exports):
        sizes = exports[name]
        if (
            sizes["qk_size"] >= qk_size
            and sizes["v_size"] >= v_size
            and (sizes["takes_bf16"] or features.dtype != "bfloat16")
            and (sizes["takes_mask"] or features.suits_full_tiles)
        ):
            shape = sizes["tile_rows"], sizes["item_keys"], sizes["qk_size"]
            for stages in range(sizes["min_stages"], sizes["max_stages"] + 1):
                shared = sizes["fixed_bytes"] + stages * sizes["stage_bytes"]
                yield BackwardTile(name, *shape, sizes["threads"], shared, stages)
