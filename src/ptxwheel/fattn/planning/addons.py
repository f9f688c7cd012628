"""The tcgen05 modules, and the gate that keeps them off a GPU until `ptxwheel tune` has passed them there.

They have never run on hardware. So the planner never chooses one by itself, and a table's entry or an
override counts only beside a seal: a digest of the GPU's model, its driver and the very code that passed.
"""

from collections.abc import Callable

from ptxwheel.devices import Device
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.planning.overrides import Table
from ptxwheel.fattn.planning.summary import CallKind
from ptxwheel.fattn.planning.tiles import TYPE_LABELS, Exports, Tile, launches, named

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

    def tiles(self, features: Features, qk_size: int, v_size: int) -> list[Tile]:
        """Those that take these heads and options, whether or not they have passed."""
        if features._replace(lower_bound=False, v_in_k=False) != Features(features.dtype):
            return []
        constants = (("POLYNOMIAL", self._device.arch.capability == _SLOW_EXPONENTIALS),)
        return [
            tile._replace(constants=constants)
            for name, sizes in named(self._exports, f"{FAMILY}_{TYPE_LABELS[features.dtype]}_")
            if (sizes["qk_size"], sizes["v_size"]) == (qk_size, v_size)
            for tile in launches(FAMILY, name, sizes, self._device, features)
        ]


def winner_when_smaller(table: Table, kind: CallKind) -> str | None:
    """The add-on that won the nearest measured call that is no larger. More work only favours its tile."""

    def sizes(each: CallKind) -> tuple[int, int, int]:
        return each.queries, each.keys, each.batch

    smaller = (
        each
        for each in table
        if each._replace(queries=kind.queries, keys=kind.keys, batch=kind.batch) == kind
        and all(own <= other for own, other in zip(sizes(each), sizes(kind), strict=True))
    )
    nearest = max(smaller, key=sizes, default=None)
    return table[nearest].module if nearest and table[nearest].module.startswith(FAMILY) else None
