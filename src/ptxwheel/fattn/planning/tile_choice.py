"""Chooses the forward pass's tile, among those that can run the call."""

from collections.abc import Sequence

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import Architecture
from ptxwheel.fattn.planning.plan import tile_rows_of
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile, smallest_tile_for

_WARPGROUP_ROWS = 64
_QUANTISED_PREFILL_ROWS = 128  # each block dequantises every tile, which fewer rows would not pay for
_QUANTISED_DECODE_TILES = 2  # dequantising twice for 16 rows takes fewer instructions than one prefill tile


def choose_tile(
    call: Call, queries: QuerySummary, keys: KeySummary, tiles: Sequence[Tile], constants: Architecture
) -> Tile:
    families: dict[str, list[Tile]] = {}
    for tile in tiles:
        families.setdefault(tile.family, []).append(tile)
    rows, decode = queries.usual * call.group, families.get("decode", [])
    fits_decode = bool(decode) and rows <= decode[-1].rows * (
        _QUANTISED_DECODE_TILES if call.quantised else 1
    )
    if "wgmma" in families and (queries.usual >= _WARPGROUP_ROWS or not fits_decode):
        return min(families["wgmma"], key=lambda tile: _hopper_cost(call, queries, keys, tile, constants))
    if "tcgen05" in families and call.window_right < UNLIMITED:  # a taller tile wastes more on the diagonal
        return min(families["tcgen05"], key=lambda tile: tile.rows)
    if "prefill" in families and not fits_decode:
        return fullest_tile(families["prefill"], call.features, constants)
    return smallest_tile_for(rows, decode or tiles)


def fullest_tile(tiles: Sequence[Tile], features: Features, constants: Architecture) -> Tile:
    """Enough warps come first, then long tiles of keys, then blocks that can overlap each other."""
    warps, rows = constants.useful_warps, _QUANTISED_PREFILL_ROWS if features.quantised else 0
    return max(
        tiles,
        key=lambda tile: (
            min(tile.resident_warps, warps),
            min(tile.rows, rows),
            tile.keys,
            tile.residents,
        ),
    )


def _hopper_cost(
    call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, constants: Architecture
) -> float:
    """The area that the tiles cover, including what they waste past the last query and the diagonal."""
    tiling = tile_rows_of(call, queries, tile, constants)
    tile_queries = tiling.tile_rows // tiling.packed_heads
    visible = float(min(keys.usual, call.window_left + call.window_right + 1))
    if call.window_right < UNLIMITED:
        if visible == keys.usual:
            visible -= min(queries.usual, visible) / 2
        visible += (tile_queries + tile.keys) / 2
    gain = constants.tall_tile_gain if tile.rows > 2 * _WARPGROUP_ROWS else 1.0
    return ceil_div(queries.usual, tile_queries) * tiling.head_tiles * tile.rows * max(visible, 1) / gain
