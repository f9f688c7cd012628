"""Chooses the tile and the number of splits for a checked call."""

from collections.abc import Sequence

from ptxwheel.devices import Device
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import architecture_of
from ptxwheel.fattn.planning.choice import Choice
from ptxwheel.fattn.planning.plan import (
    Plan,
    complete_plan,
    features_of,
    tile_rows_of,
    tma_key_rows,
    unsplit_blocks,
    visible_keys,
)
from ptxwheel.fattn.planning.shape import KeySummary
from ptxwheel.fattn.planning.splits import choose_splits
from ptxwheel.fattn.planning.tiles import Exports, Tile, at_best_depth, available_tiles, smallest_tile_for
from ptxwheel.fattn.planning.tuned import CallKind, Table, options_of

_WARPGROUP_ROWS = 64
_TMA_ROW_STEP = 16  # pieces of a paged tile must keep the swizzle's alignment, and not be too many
_PARTIAL_ITEM_SIZE = 4
_QUANTISED_PREFILL_ROWS = 128  # each block dequantises every tile, which fewer rows would not pay for
_QUANTISED_DECODE_TILES = 2  # dequantising twice for 16 rows takes fewer instructions than one prefill tile


class Planner:
    """Plans calls for one device and one target's modules."""

    def __init__(self, exports: Exports, device: Device, table: Table | None = None) -> None:
        self.exports, self.device, self._table = exports, device, table or {}
        self._constants = architecture_of(device.arch)
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}

    def tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """Every tile and pipeline depth that takes these heads and options."""
        heads = features.dtype, qk_size, v_size, features.dropout, features.quantised
        if heads not in self._tiles:
            self._tiles[heads] = available_tiles(self.exports, self.device, features, qk_size, v_size)
        return [tile for tile in self._tiles[heads] if tile.takes_mask or features.mask is Element.none]

    def usable_tiles(self, call: Call, keys: KeySummary) -> list[Tile]:
        """Those of `tiles` that can also read this call's tensors."""
        tiles = self.tiles(call.features, call.qk_size, call.v_size)
        suits_tma = tiles[-1].family == "wgmma" and keys.suits_tma and call.q.suits_tma
        return [
            tile
            for tile in tiles
            if tile.family != "wgmma" or (suits_tma and tma_key_rows(call, tile) % _TMA_ROW_STEP == 0)
        ]

    def reachable_tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """The tiles that `plan` may choose for these heads, whatever the lengths."""
        tiles = self.tiles(features, qk_size, v_size)
        reachable = [tile for tile in at_best_depth(*tiles) if tile.family != "prefill"]
        if prefill := [tile for tile in at_best_depth(*tiles) if tile.family == "prefill"]:
            reachable.append(self._fullest(prefill, features))
        wanted = features.dtype, qk_size, v_size, options_of(features)
        for kind, winner in self._table.items():
            if (kind.dtype, kind.qk_size, kind.v_size, kind.options) == wanted:
                reachable += filter(winner.choice_for().allows, tiles)
        return list(dict.fromkeys(reachable))

    def plan(self, call: Call, keys: KeySummary, choice: Choice | None = None) -> Plan:
        """`choice` takes the place of the tuning table. Either is ignored if its tile cannot run the call."""
        tiles = self.usable_tiles(call, keys)
        choice = choice or self._tuned_choice(call, keys, tiles)
        chosen = [tile for tile in tiles if choice.allows(tile)] if choice else []
        tile = self._choose_tile(call, keys, at_best_depth(*(chosen or tiles)))
        if forced := call.forced_splits or (choice.splits if choice and chosen else None):
            splits = max(1, min(forced, ceil_div(keys.most, tile.keys)))
        else:
            splits = self._choose_splits(call, keys, tile)
        return complete_plan(call, keys, tile, splits, self.device, self.exports["merge"])

    def _tuned_choice(self, call: Call, keys: KeySummary, tiles: Sequence[Tile]) -> Choice | None:
        winner = self._table and self._table.get(CallKind.of(call, keys, features_of(call, keys)))
        if winner and (tile := next(filter(winner.choice_for().allows, tiles), None)):
            return winner.choice_for(unsplit_blocks(call, tile, tile_rows_of(call, tile, self._constants)))
        return None

    def _choose_tile(self, call: Call, keys: KeySummary, tiles: Sequence[Tile]) -> Tile:
        families: dict[str, list[Tile]] = {}
        for tile in tiles:
            families.setdefault(tile.family, []).append(tile)
        queries = call.usual_queries
        rows, decode = queries * call.group, families.get("decode", [])
        fits_decode = bool(decode) and rows <= decode[-1].rows * (
            _QUANTISED_DECODE_TILES if call.quantised else 1
        )
        if "wgmma" in families and (queries >= _WARPGROUP_ROWS or not fits_decode):
            return min(families["wgmma"], key=lambda tile: self._hopper_cost(call, keys, tile))
        if "prefill" in families and not fits_decode:
            return self._fullest(families["prefill"], call.features)
        return smallest_tile_for(rows, decode or tiles)

    def _fullest(self, tiles: Sequence[Tile], features: Features) -> Tile:
        """Enough warps come first, then long tiles of keys, then blocks that can overlap each other."""
        warps, rows = self._constants.useful_warps, _QUANTISED_PREFILL_ROWS if features.quantised else 0
        return max(
            tiles,
            key=lambda tile: (
                min(tile.resident_warps, warps),
                min(tile.rows, rows),
                tile.keys,
                tile.residents,
            ),
        )

    def _hopper_cost(self, call: Call, keys: KeySummary, tile: Tile) -> float:
        """The area that the tiles cover, including what they waste past the last query and the diagonal."""
        queries = call.usual_queries
        tiling = tile_rows_of(call, tile, self._constants)
        tile_queries = tiling.tile_rows // tiling.packed_heads
        visible = float(min(keys.usual, call.window_left + call.window_right + 1))
        if call.window_right < UNLIMITED:
            if visible == keys.usual:
                visible -= min(queries, visible) / 2
            visible += (tile_queries + tile.keys) / 2
        gain = self._constants.tall_tile_gain if tile.rows > 2 * _WARPGROUP_ROWS else 1.0
        return ceil_div(queries, tile_queries) * tiling.head_tiles * tile.rows * max(visible, 1) / gain

    def _choose_splits(self, call: Call, keys: KeySummary, tile: Tile) -> int:
        visible, fill = visible_keys(call, keys, tile), 1.0
        if call.window_right < UNLIMITED and visible == keys.usual:
            fill -= min(max(call.usual_queries - tile.rows, 0), visible) / visible / 2
        if call.ragged_keys and call.batch > 1:
            fill /= 2  # the lengths are on the device, and a batch is seldom full
        tile_bytes = tile.keys * (call.k_row.nbytes + (0 if keys.v_in_k else call.v_row.nbytes))
        return choose_splits(
            self._constants,
            work_items=unsplit_blocks(call, tile, tile_rows_of(call, tile, self._constants)),
            key_tiles=ceil_div(visible, tile.keys),
            fill=fill,
            partial_tiles=call.output_rows * call.v_size * _PARTIAL_ITEM_SIZE / tile_bytes,
            multiprocessors=self.device.multiprocessors,
            residents=tile.residents,
        )
