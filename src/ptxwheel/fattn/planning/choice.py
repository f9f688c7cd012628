"""A decision that takes the place of the planner's own."""

from typing import NamedTuple

from ptxwheel.fattn.planning.tiles import Tile


class Choice(NamedTuple):
    """The planner decides whatever is None."""

    family: str | None = None
    module: str | None = None
    rows: int | None = None
    slots: int | None = None
    splits: int | None = None

    @classmethod
    def of(cls, tile: Tile, splits: int | None) -> "Choice":
        return cls(tile.family, tile.module, tile.rows, tile.slots, splits)

    def allows(self, tile: Tile) -> bool:
        return (
            self.family in (None, tile.family)
            and self.module in (None, tile.module)
            and self.rows in (None, tile.rows)
            and self.slots in (None, tile.slots)
        )
