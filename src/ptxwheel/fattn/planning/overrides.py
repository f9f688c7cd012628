"""Decisions that take the place of the planner's own: a caller's, or those of a tuning table."""

from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.fattn.planning.summary import CallKind
from ptxwheel.fattn.planning.tiles import Tile


class Choice(NamedTuple):
    """The planner decides whatever is None."""

    family: str | None = None
    module: str | None = None
    rows: int | None = None
    slots: int | None = None
    splits: int | None = None
    cluster: int | None = None  # the most splits that merge in one

    @classmethod
    def of(cls, tile: Tile, splits: int | None, cluster: int | None = None) -> "Choice":
        return cls(tile.family, tile.module, tile.rows, tile.slots, splits, cluster)

    def allows(self, tile: Tile) -> bool:
        return (
            self.family in (None, tile.family)
            and self.module in (None, tile.module)
            and self.rows in (None, tile.rows)
            and self.slots in (None, tile.slots)
        )


class Winner(NamedTuple):
    """The choice that was measured to be fastest for one kind of call on one GPU."""

    module: str
    rows: int
    slots: int
    splits: int
    unsplit_blocks: int  # of the call that was measured
    cluster: int = 1
    seal: str = ""  # of an add-on module, from launch/seals.py

    def choice_for(self, unsplit_blocks: int | None = None) -> Choice:
        """A call of the same kind may have a larger or smaller batch. It keeps the number of blocks."""
        splits = self.splits
        if unsplit_blocks and splits > 1:
            splits = max(1, splits * self.unsplit_blocks // unsplit_blocks)
            splits -= splits % self.cluster if splits > self.cluster > 1 else 0
        return Choice(
            module=self.module, rows=self.rows, slots=self.slots, splits=splits, cluster=self.cluster
        )


Table = Mapping[CallKind, Winner]
