"""Makes a checked call's plan: its tile, then its splits, unless an override or a tuning table gives them."""

import copy
from collections.abc import Sequence
from typing import Self

from ptxwheel.devices import Device
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.addons import FAMILY, Addons, winner_when_smaller
from ptxwheel.fattn.planning.architectures import architecture_of
from ptxwheel.fattn.planning.overrides import Choice, Table
from ptxwheel.fattn.planning.plan import (
    Plan,
    Splits,
    complete_plan,
    features_of,
    places_for,
    tile_rows_of,
    unsplit_blocks,
)
from ptxwheel.fattn.planning.splits import Room, choose_splits, given_splits, work_of
from ptxwheel.fattn.planning.summary import (
    CallKind,
    KeySummary,
    QuerySummary,
    nearest_power_of_two,
    options_of,
)
from ptxwheel.fattn.planning.tile_choice import choose_tile, fullest_tile
from ptxwheel.fattn.planning.tiles import Exports, Tile, at_best_depth, available_tiles


class Planner:
    """Plans calls for one device and one target's modules."""

    def __init__(
        self, exports: Exports, device: Device, table: Table | None = None, addons: Addons | None = None
    ) -> None:
        self.exports, self.device, self._table = exports, device, table or {}
        self._addons, self._trusts_overrides = addons, bool(addons and addons.are_harmless)
        self._constants = architecture_of(device.arch)
        self._may_cluster = True
        self._tiles: dict[tuple[object, ...], list[Tile]] = {}

    def tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """Every tile and pipeline depth that takes these heads and options."""
        heads = features.dtype, qk_size, v_size, features.dropout, features.quantised
        if heads not in self._tiles:
            self._tiles[heads] = self._find_tiles(features, qk_size, v_size)
        return [tile for tile in self._tiles[heads] if tile.takes_mask or features.suits_full_tiles]

    def _find_tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        return available_tiles(self.exports, self.device, features, qk_size, v_size)

    def addon_tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """They are not among `tiles`, and run only where they are named and have passed."""
        return self._addons.tiles(features, qk_size, v_size) if self._addons else []

    def usable_tiles(self, call: Call, queries: QuerySummary, keys: KeySummary) -> list[Tile]:
        """Those of `tiles` that can also read this call's tensors."""
        tiles = self.tiles(call.features, call.qk_size, call.v_size)
        return [tile for tile in tiles if not tile.uses_tma or tma.can_feed(call, queries, keys, tile)]

    def reachable_tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """The tiles that `plan` may choose for these heads, whatever the lengths."""
        tiles = self.tiles(features, qk_size, v_size)
        reachable = self._usual_tiles(tiles, features)
        wanted = features.dtype, qk_size, v_size, options_of(features)
        for kind, winner in self._table.items():
            if (kind.dtype, kind.qk_size, kind.v_size, kind.options) == wanted:
                offered = tiles + self.addon_tiles(features, qk_size, v_size)
                reachable += self._allowed(winner.choice_for(), offered, features, trusted=False)
        return list(dict.fromkeys(reachable))

    def plan(self, call: Call, queries: QuerySummary, keys: KeySummary, choice: Choice | None = None) -> Plan:
        """`choice` takes the place of the tuning table. Either is ignored if its tile cannot run the call."""
        tiles = self.usable_tiles(call, queries, keys)
        features, trusted = features_of(call, queries, keys), bool(choice) and self._trusts_overrides
        addons = self.addon_tiles(features, call.qk_size, call.v_size)
        offered = tiles + [tile for tile in addons if tma.can_feed(call, queries, keys, tile)]
        choice = choice or self._tuned_choice(call, queries, keys, offered)
        chosen = self._allowed(choice, offered, features, trusted=trusted) if choice else []
        tile = self._choose_tile(call, queries, keys, chosen or tiles)
        asked = call.forced_splits or (choice.splits if choice and chosen else None)
        forced = max(1, min(asked, ceil_div(keys.most, tile.keys))) if asked else 0
        splits = self._choose_splits(call, queries, keys, tile, forced)
        if choice and chosen and choice.cluster:
            splits = given_splits(splits.blocks, self.room_for(tile), choice.cluster)
        return complete_plan(call, queries, keys, tile, splits, self.device, self.exports["merge"])

    def room_for(self, tile: Tile) -> Room:
        may_cluster = self._may_cluster and tile.family == "decode"
        largest_cluster = self.exports["merge"]["largest_cluster"] if may_cluster else 1
        return Room(places_for(tile, self.device), tile.residents, largest_cluster)

    @property
    def table(self) -> Table:
        return self._table

    def untuned(self) -> Self:
        twin = copy.copy(self)
        twin._table = {}
        return twin

    def without_clusters(self) -> Self:
        twin = copy.copy(self)
        twin._may_cluster = False
        return twin

    def trusting(self) -> Self:
        """For a process that may hang or crash without harm: there, an override needs no seal."""
        twin = copy.copy(self)
        twin._trusts_overrides = True
        return twin

    def require_backward(self) -> None:
        """Raises UnsupportedError on a kind of device that has no backward pass."""

    def _allowed(
        self, choice: Choice, tiles: Sequence[Tile], features: Features, *, trusted: bool
    ) -> list[Tile]:
        """Every tile that a table or an override brings into use passes through here."""
        allowed = [tile for tile in tiles if choice.allows(tile)]
        if self._addons and (choice.family or choice.module):
            return [t for t in allowed if t.family != FAMILY or trusted or self._addons.admits(t, features)]
        return [tile for tile in allowed if tile.family != FAMILY]

    def _usual_tiles(self, tiles: Sequence[Tile], features: Features) -> list[Tile]:
        """Those that `_choose_tile` may choose."""
        usual = [tile for tile in at_best_depth(*tiles) if tile.family != "prefill"]
        if prefill := [tile for tile in at_best_depth(*tiles) if tile.family == "prefill"]:
            usual.append(fullest_tile(prefill, features, self._constants))
        return usual

    def _choose_tile(
        self, call: Call, queries: QuerySummary, keys: KeySummary, tiles: Sequence[Tile]
    ) -> Tile:
        return choose_tile(call, queries, keys, at_best_depth(*tiles), self._constants)

    def _choose_splits(
        self, call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, forced: int
    ) -> Splits:
        if forced:
            return given_splits(forced, self.room_for(tile))
        return choose_splits(
            work_of(call, queries, keys, tile, self.device), self.room_for(tile), self._constants
        )

    def _tuned_choice(
        self, call: Call, queries: QuerySummary, keys: KeySummary, tiles: Sequence[Tile]
    ) -> Choice | None:
        if not self._table:
            return None
        kind = CallKind.of(call, queries, keys, features_of(call, queries, keys))
        winner = self._table.get(kind)
        if winner is None and tiles[-1].family == FAMILY:
            typical = kind._replace(queries=nearest_power_of_two(min(queries.mean, queries.usual)))
            module = winner_when_smaller(self._table, typical)
            return Choice(module=module) if module else None
        if winner and (tile := next(filter(winner.choice_for().allows, tiles), None)):
            choice = winner.choice_for(
                unsplit_blocks(call, queries, tile, tile_rows_of(call, queries, tile, self._constants))
            )
            # Entries differ by batch, which must not decide the order in which given splits are added.
            return choice._replace(cluster=None) if call.forced_splits else choice
        return None
