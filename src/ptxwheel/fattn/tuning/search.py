"""Finds the fastest tile, pipeline depth and number of splits for each of a model's shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn import table_files
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.interface import FlashAttention
from ptxwheel.fattn.launch.modules import attention_request, merge_request
from ptxwheel.fattn.planning.overrides import Choice, Winner
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.planning.splits import split_choices
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.fattn.tuning import inputs
from ptxwheel.fattn.tuning.audition import FAILURES, Audition, Verdict, hold
from ptxwheel.fattn.tuning.backward import BackwardSearch
from ptxwheel.fattn.tuning.bench import Bench
from ptxwheel.fattn.tuning.contest import TOLERANCE, Contest, Measured, ShapeResult
from ptxwheel.fattn.tuning.model import Model, Shape

LARGEST_SHAPE_BYTES = 1 << 30  # a larger call fills any GPU, and the model may need the memory
_TILES_TO_SPLIT = 2  # how many of the fastest tiles are tried with every number of splits
_LSE_TOLERANCE = 1e-3


class Tuner:
    """Tunes one model on the kernel's device. The options are checked at once, and `run` measures."""

    timeout = 120.0
    """The seconds that a child process has to check and time an add-on module on one shape."""

    def __init__(self, kernel: FlashAttention, **description: object) -> None:
        if kernel.device is None:
            raise ArgumentError(
                "Tuning measures a device: load the kernel with device=, and not arch= alone."
            )
        self._kernel, self._model = kernel, Model.described(description)
        shapes = list(self._model.shapes())
        if self._model.backward:
            kernel.modules_for(**self._model.as_workload())  # raises for what the backward pass does not take
        self.shapes = [shape for shape in shapes if inputs.tensor_bytes(shape) <= LARGEST_SHAPE_BYTES]
        self.too_large = [shape for shape in shapes if shape not in self.shapes]
        self.path = table_files.prepare_path(kernel)
        self._bench = Bench(kernel)
        self.unit = self._bench.unit
        self.verdicts: list[Verdict] = []
        """On add-on modules. Tuners that share this list also share what has passed and failed."""

    def run(self) -> Iterator[ShapeResult[Any]]:
        """Each shape's winner is stored before its result is given, so an interrupt loses nothing."""
        for shape in self.shapes:
            result, winner = self._tune_backward(shape) if shape.backward else self._tune_forward(shape)
            table_files.store(self._kernel, result.best.plan.kind, winner)
            self._kernel.reload_tuning()
            yield result

    def _tune_forward(self, shape: Shape) -> tuple[ShapeResult[Any], Winner]:
        result = Search(self._bench, inputs.make_calls(self._bench, self._model, shape), shape).run()
        self._bench.scope.drop_results()
        result, seal = self._with_addons(result)
        plan = result.best.plan
        tile, (splits, cluster) = plan.tile, plan.splits
        return result, Winner(tile.module, tile.rows, tile.slots, splits, plan.unsplit_blocks, cluster, seal)

    def _tune_backward(self, shape: Shape) -> tuple[ShapeResult[Any], Winner]:
        calls = inputs.make_backward_calls(self._bench, self._model, shape)
        result = BackwardSearch(self._bench, calls, shape).run()
        self._bench.scope.drop_results()
        plan = result.best.plan
        tile, unsplit_blocks = plan.tile, plan.work_items // plan.splits
        return result, Winner(tile.module, tile.rows, tile.stages, plan.splits, unsplit_blocks)

    def _with_addons(self, usual: ShapeResult[Plan]) -> tuple[ShapeResult[Plan], str]:
        """Also returns the seal of an add-on that won. One that failed or cannot load is not tried again."""
        shape, given_up = usual.shape, {each.module for each in self.verdicts if not each.seal}
        verdicts = tuple(
            self._audition(tile.module, usual)
            for tile in self._kernel.planner.addon_tiles(
                usual.best.plan.features, shape.qk_size, shape.v_size
            )
            if tile.rows <= 2 * shape.queries * shape.heads // shape.kv_heads and tile.module not in given_up
        )
        result = usual._replace(verdicts=verdicts, tried=usual.tried + len(verdicts))
        faster = [each for each in verdicts if each.outcome == "faster"]
        # Each was timed in its own process, but beside the same rival.
        if (best := min(faster, key=lambda each: each.cost / each.rival_cost, default=None)) and best.plan:
            return result._replace(best=Measured(best.plan, best.cost)), best.seal
        return result, ""

    def _audition(self, module: str, usual: ShapeResult[Plan]) -> Verdict:
        kernel, shape = self._kernel, usual.shape
        place = kernel.device, str(kernel.arch), kernel.target
        model = self._model.replace(dtype=shape.dtype, mask=None)  # the child need not import their library
        seals = frozenset(each.seal for each in self.verdicts)
        verdict = hold(Audition(*place, model, shape, module, usual.best.choice, seals, self.timeout))
        self.verdicts.append(verdict)
        if verdict.outcome in FAILURES:
            table_files.break_seals(kernel, module)
        return verdict


class Search(Contest[Plan]):
    """First every tile with the planner's splits for it, then every number of splits for the best tiles."""

    def run(self) -> ShapeResult[Plan]:
        fattn = self._bench.fattn
        default = self.start(Choice())
        features, tiles = default.plan.features, self._tiles_worth_trying(default.plan)
        fattn.assemble(
            [*(attention_request(tile, features) for tile in tiles), merge_request(features.dtype)]
        )
        for tile in tiles:
            self._try(Choice.of(tile, None))
        for plan, _ in self._ranking()[:_TILES_TO_SPLIT]:
            self._try_splits(plan)
        return self._result(default)

    def challenge(self, first: Measured[Plan], tile: Tile) -> list[Measured[Plan]] | None:
        """`first` and the tile at its best splits, measured in turn. None if any of its results differs."""
        self._try(Choice.of(tile, None))
        for own in [each for each in self._ranking() if each.plan.tile == tile]:
            self._try_splits(own.plan)
        if self._wrong:
            return None
        best = next(each for each in self._ranking() if each.plan.tile == tile)
        rivals = self._rematch(first, best) if self._bench.is_timed else [first, best]
        return rivals if self._agree(*self._run(best.choice)[1]) else None

    def _tiles_worth_trying(self, default: Plan) -> list[Tile]:
        """Leave out those that are mostly empty, and those that would read K and V many times over."""
        shape = self._shape
        tiles = self._bench.fattn.planner.tiles(default.features, shape.qk_size, shape.v_size)
        rows, own = shape.queries * shape.heads // shape.kv_heads, default.tile
        return [
            tile
            for tile in tiles
            if tile.rows <= max(2 * rows, own.rows)
            and ceil_div(rows, tile.rows) <= 2 * ceil_div(rows, own.rows)
        ]

    def _try_splits(self, plan: Plan) -> None:
        room = self._bench.fattn.planner.room_for(plan.tile)
        for ways in split_choices(plan.unsplit_blocks, plan.key_tiles, room):
            for splits in ways:
                self._try(Choice.of(plan.tile, *splits))

    def _latest_plan(self) -> Plan:
        return self._bench.fattn.plans[-1]

    def _agree(self, *results: Any) -> bool:
        (out, lse), (expected_out, expected_lse) = results, self._expected
        allowed = np.abs(expected_out).max(-1, keepdims=True) * TOLERANCE[self._shape.dtype]
        outputs_agree = (np.abs(out - expected_out) <= allowed).all()
        return bool(outputs_agree and np.allclose(lse, expected_lse, rtol=1e-5, atol=_LSE_TOLERANCE))
