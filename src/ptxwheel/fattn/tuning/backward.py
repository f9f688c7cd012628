"""Finds the fastest tile, pipeline depth and number of splits for a backward call."""

from typing import Any

import numpy as np

from ptxwheel.fattn.planning.backward import SPLIT_COUNTS, BackwardPlan
from ptxwheel.fattn.planning.backward_tile_choice import available_tiles
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.tuning.contest import TOLERANCE, Contest, ShapeResult, choice_of

_MOST_ROUNDS = 8  # of blocks. More splits cannot even out the last round by much, and take memory


class BackwardSearch(Contest[BackwardPlan]):
    """First every tile with the planner's splits for it, then every number of splits for the best tile."""

    def run(self) -> ShapeResult[BackwardPlan]:
        default, fattn, shape = self.start(Choice()), self._bench.fattn, self._shape
        described = fattn.planner.exports, fattn.properties, default.plan.features
        for tile in available_tiles(*described, shape.qk_size, shape.v_size):
            self._try(Choice(module=tile.module, slots=tile.stages))
        best = self._ranking()[0].plan
        most = _MOST_ROUNDS * fattn.properties.multiprocessors * best.splits // best.work_items
        for splits in SPLIT_COUNTS:
            if splits <= max(most, 1):
                self._try(choice_of(best)._replace(splits=splits))
        return self._result(default)

    def _latest_plan(self) -> BackwardPlan:
        return self._bench.fattn.backward_plans[-1]

    def _agree(self, *results: Any) -> bool:
        """A gradient's terms may cancel, so a row's error is not in proportion to that row alone."""
        for found, expected in zip(results, self._expected, strict=True):
            sizes = np.abs(expected).max(-1, keepdims=True)
            if not (np.abs(found - expected) <= (sizes + sizes.mean()) * TOLERANCE[self._shape.dtype]).all():
                return False
        return True
