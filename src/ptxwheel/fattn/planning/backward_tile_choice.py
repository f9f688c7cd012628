"""Chooses the backward pass's module for a device. Every size comes from a module's exports."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.backward import BackwardCall
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.tiles import Exports

_WGMMA, _MMA, _SIMT = "backward_wgmma_", "backward_mma_", "backward_simt"
_MOST_WGMMA_PADDING = 2  # an estimate of how much faster than mma.sync it is, for the same area


class BackwardTile(NamedTuple):
    module: str
    rows: int
    keys: int
    dq_columns: int  # of the fp32 sums
    threads: int
    shared_bytes: int
    stages: int = 1  # how many tiles of Q and d_out shared memory holds, where a module has the choice
    column_passes: int = 1  # how many blocks share the columns of one work item

    @property
    def is_wgmma(self) -> bool:
        return self.module.startswith(_WGMMA)

    def packed_heads(self, group: int) -> int:
        """How many of a KV head's query heads share a tile's rows."""
        return 1 if self.is_wgmma else group

    def row_tiles(self, queries: int, group: int) -> tuple[int, int]:
        """How many steps a walk over these queries has, and how many tiles each step."""
        packed = self.packed_heads(group)
        return ceil_div(queries * packed, self.rows), group // packed

    def is_named_by(self, choice: Choice) -> bool:
        return choice.module == self.module and choice.slots in (None, self.stages)


def available_tiles(
    exports: Exports, device: Device, features: Features, qk_size: int, v_size: int
) -> list[BackwardTile]:
    """The narrowest tiles that take these heads and fit the device. Each family's best comes first."""

    def width(tile: BackwardTile) -> int:
        return exports[tile.module]["qk_size"] + exports[tile.module]["v_size"]

    def merit(tile: BackwardTile) -> tuple[int, int, int]:
        return exports[tile.module].get("score_rows", 0), tile.rows * tile.keys, tile.stages

    tiles = _tensor_core_tiles(exports, features, qk_size, v_size)
    if fitting := [tile for tile in tiles if tile.shared_bytes <= device.shared_per_block]:
        narrowest = [tile for tile in fitting if width(tile) == min(map(width, fitting))]
        return sorted(narrowest, key=merit, reverse=True)
    if _SIMT not in exports:
        raise UnsupportedError(
            f"No backward module of this target fits heads of {qk_size}/{v_size} into the "
            f"{device.shared_per_block:,} bytes of shared memory of {device.name}. "
            f"Build the wheel with target {device.arch}."
        )
    sizes = exports[_SIMT]
    shape = sizes["tile_rows"], sizes["item_keys"], round_up(qk_size, sizes["panel_columns"])
    passes = ceil_div(max(qk_size, v_size), sizes["columns"])
    return [BackwardTile(_SIMT, *shape, sizes["threads"], sizes["fixed_bytes"], column_passes=passes)]


def usable_tiles(call: BackwardCall, exports: Exports, device: Device) -> list[BackwardTile]:
    """Those that can also read this call's tensors."""
    queries = call.queries
    suits_tma = tma.suits_queries(call, queries.rows, queries.strides) and tma.suits_keys(call, call.keys)
    tiles = available_tiles(exports, device, call.features, call.qk_size, call.v_size)
    return [tile for tile in tiles if suits_tma or not tile.is_wgmma]


def usual_tiles(tiles: Sequence[BackwardTile]) -> list[BackwardTile]:
    """The best of each family."""
    others = [tile for tile in tiles if tile.is_wgmma != tiles[0].is_wgmma]
    return [tiles[0], *others[:1]]


def choose_tile(call: BackwardCall, tiles: Sequence[BackwardTile]) -> BackwardTile:
    """wgmma does not pack heads, so a few queries in a large group would leave its tiles nearly empty."""

    def cost(tile: BackwardTile) -> int:
        steps, heads = tile.row_tiles(call.queries.usual, call.group)
        return steps * heads * tile.rows * (1 if tile.is_wgmma else _MOST_WGMMA_PADDING)

    return min(usual_tiles(tiles), key=cost)


def _tensor_core_tiles(
    exports: Exports, features: Features, qk_size: int, v_size: int
) -> Iterator[BackwardTile]:
    is_bf16 = features.dtype == "bfloat16"
    suits_full_tiles = features.suits_full_tiles and not features.dropout
    wgmma = _WGMMA + ("bf16" if is_bf16 else "f16")
    for name in filter(lambda name: name.startswith((_MMA, wgmma)), exports):
        sizes = exports[name]
        if sizes["qk_size"] < qk_size or sizes["v_size"] < v_size:
            continue
        shape = sizes["tile_rows"], sizes["item_keys"], sizes["qk_size"], sizes["threads"]
        if name.startswith(wgmma):
            if not features.strided and (sizes["takes_mask"] or suits_full_tiles):
                yield BackwardTile(name, *shape, sizes["fixed_bytes"])
        elif (sizes["takes_bf16"] or not is_bf16) and (sizes["takes_mask"] or features.suits_full_tiles):
            for stages in range(sizes["min_stages"], sizes["max_stages"] + 1):
                yield BackwardTile(name, *shape, sizes["fixed_bytes"] + stages * sizes["stage_bytes"], stages)
