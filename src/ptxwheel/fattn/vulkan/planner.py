"""Chooses a Vulkan call's tile and splits."""

import functools
from collections.abc import Callable, Sequence

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.overrides import Choice, Table
from ptxwheel.fattn.planning.plan import Plan, Splits, tile_rows_of, unsplit_blocks, visible_keys
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary
from ptxwheel.fattn.planning.tiles import Tile, smallest_tile_for
from ptxwheel.fattn.vulkan.tiles import EXPORTS, Matrices, available_tiles, matrices_of
from ptxwheel.hardware import Device
from ptxwheel.logs import log
from ptxwheel.vulkan.adapters import Adapter
from ptxwheel.vulkan.quirks import Quirk, quirks_of

_WORKGROUPS_TO_FILL = 4  # a multiprocessor
_FEWEST_TILES_IN_A_SPLIT = 2
# One workgroup must end long before the driver's watchdog resets the GPU, or its limit on loops is reached.
_MOST_TILES_IN_A_SPLIT, _MOST_TILES_IN_SHORT_LOOPS = 4096, 64


def refuse(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} is not implemented on Vulkan, which has only the forward pass for inference. "
        "Train on an NVIDIA GPU, or with PyTorch's own attention."
    )


class VulkanPlanner(Planner):
    def __init__(
        self, adapter: Adapter, device: Device, probe: Callable[[Matrices], bool], table: Table
    ) -> None:
        super().__init__(EXPORTS, device, table)
        self._adapter, self._probe = adapter, probe
        self._quirks, self._matrices = quirks_of(self._adapter), matrices_of(self._adapter)

    def _find_tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        if features.dropout:
            raise refuse("dropout")
        matrices = self._matrices if features.dtype == "float16" else None
        if not (tiles := available_tiles(self._adapter, matrices, qk_size, v_size)):
            raise UnsupportedError(
                f"No tile for heads of {qk_size}/{v_size} fits the {self._adapter.shared_bytes:,} bytes of "
                f"shared memory of {self._adapter}. Use another device."
            )
        return tiles

    def plan(self, call: Call, queries: QuerySummary, keys: KeySummary, choice: Choice | None = None) -> Plan:
        """`key_tiles` decides how much goes in one submission, so here it is a bound and no estimate."""
        plan = super().plan(call, queries, keys, choice)
        longest = keys._replace(usual=keys.most) if keys.may_pass_usual else keys
        return plan._replace(
            key_tiles=ceil_div(visible_keys(call, queries, longest, plan.tile), plan.tile.keys)
        )

    def require_backward(self) -> None:
        raise refuse("The backward pass")

    def _usual_tiles(self, tiles: Sequence[Tile], features: Features) -> list[Tile]:
        """The decode tiles, and those of the family that takes more rows."""
        families = {tile.family for tile in tiles}
        has_fast_matrices = "matrix" in families and Quirk.SLOW_MATRICES not in self._quirks
        wide = (
            "matrix" if (has_fast_matrices or families == {"matrix"}) and self._matrices_work else "prefill"
        )
        return [tile for tile in tiles if tile.family in ("decode", wide)]

    def _choose_tile(
        self, call: Call, queries: QuerySummary, keys: KeySummary, tiles: Sequence[Tile]
    ) -> Tile:
        rows = queries.usual * call.group
        decode = [tile for tile in tiles if tile.family == "decode" and tile.rows >= rows]
        usual = decode or self._usual_tiles(tiles, call.features)
        return smallest_tile_for(
            rows, usual or self._usual_tiles(self.usable_tiles(call, queries, keys), call.features)
        )

    def _choose_splits(
        self, call: Call, queries: QuerySummary, keys: KeySummary, tile: Tile, forced: int
    ) -> Splits:
        longest = ceil_div(min(keys.most, call.window_left + tile.rows + call.window_right), tile.keys)
        most_tiles = (
            _MOST_TILES_IN_SHORT_LOOPS if Quirk.SHORT_LOOPS in self._quirks else _MOST_TILES_IN_A_SPLIT
        )
        blocks = unsplit_blocks(call, queries, tile, tile_rows_of(call, queries, tile, self._constants))
        filling = min(
            _WORKGROUPS_TO_FILL * self.device.multiprocessors // blocks,
            visible_keys(call, queries, keys, tile) // (_FEWEST_TILES_IN_A_SPLIT * tile.keys),
        )
        return Splits(max(forced or filling, ceil_div(longest, most_tiles), 1))

    @functools.cached_property
    def _matrices_work(self) -> bool:
        works = self._matrices is not None and self._probe(self._matrices)
        if not works:
            log.warning(
                "The cooperative matrices of %s failed a test, so attention does without.", self._adapter
            )
        return works
