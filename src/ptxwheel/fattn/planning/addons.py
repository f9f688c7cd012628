"""The tcgen05 modules, and the gate that keeps them off a GPU until `ptxwheel tune` has passed them there.

They have never run on hardware. So the planner never chooses one by itself, and a table's entry or an
override counts only beside a seal: a digest of the GPU's model, its driver and the very code that passed.
"""

from collections.abc import Callable

from ptxwheel.devices import Device
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.planning.overrides import Table
from ptxwheel.fattn.planning.summary import CallKind
from ptxwheel.fattn.planning.tiles import TYPE_LABELS, Exports, Tile, launches

FAMILY = "tcgen05"
_SLOW_EXPONENTIALS = (10, 0)


class Addons:
    """`admits` is the gate. They `are_harmless` on the CPU device, where an override needs no seal."""

    def __init__(
        self,
        exports: Exports,
        device: Device,
        admits: Callable[[Tile, Features], bool],
        *,
        are_harmless: bool,
    ) -> None:
        self._exports, self._device = exports, device
        self.admits, self.are_harmless = admits, are_harmless

    def tile(self, features: Features, qk_size: int, v_size: int) -> Tile | None:
        """The one that takes these heads and options, whether or not it has passed."""
        name = f"{FAMILY}_{TYPE_LABELS[features.dtype]}_{qk_size}"
        is_plain = features._replace(lower_bound=False, v_in_k=False) == Features(features.dtype)
        if not (is_plain and qk_size == v_size and name in self._exports):
            return None
        constants = (("POLYNOMIAL", self._device.arch.capability == _SLOW_EXPONENTIALS),)
        tiles = launches(FAMILY, name, self._exports[name], self._device, features)
        return next((tile._replace(constants=constants) for tile in tiles), None)


def wins_when_smaller(table: Table, kind: CallKind) -> bool:
    """Whether an add-on won the nearest measured call that is no larger. More work only favours its tile."""

    def sizes(each: CallKind) -> tuple[int, int, int]:
        return each.queries, each.keys, each.batch

    smaller = (
        each
        for each in table
        if each._replace(queries=kind.queries, keys=kind.keys, batch=kind.batch) == kind
        and all(own <= other for own, other in zip(sizes(each), sizes(kind), strict=True))
    )
    nearest = max(smaller, key=sizes, default=None)
    return nearest is not None and table[nearest].module.startswith(FAMILY)
