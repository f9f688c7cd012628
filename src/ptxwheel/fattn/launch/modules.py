"""The module and the JIT-time constants behind each kernel, and the kernels that are loaded for a plan."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ptxwheel.devices import Dimensions
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.formats import Row
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.loader.kernel import Kernel, Request


def attention_request(tile: Tile, features: Features) -> Request:
    return tile.module, {**features.constants(), "SLOTS": tile.slots}


def merge_request(dtype: str) -> Request:
    return "merge", {"BFLOAT": dtype == "bfloat16"}


def merge_results_request() -> Request:
    return "merge_results", {}


def append_request(dtype: str, quantised: tuple[Row, Row] | None) -> Request:
    constants: dict[str, int] = {"BFLOAT": dtype == "bfloat16"}
    if quantised is None:
        return "append", constants
    return "quantised_append", constants | {"K_FORMAT": quantised[0].format, "V_FORMAT": quantised[1].format}


def classifier_request(mask: Element) -> Request:
    return "prepare_mask", {"MASK": mask}


class Geometry(NamedTuple):
    """In the order of a launch's arguments."""

    grid: Dimensions
    block: Dimensions
    shared_bytes: int = 0


class Launchers(NamedTuple):
    attend: Callable[..., None]
    merge: Callable[..., None] | None


class Functions:
    """The loaded kernels behind each plan, which every call on one device shares."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._loaded: dict[object, Launchers] = {}

    def load(self, plan: Plan, needed_next: Iterable[Request]) -> Launchers:
        """Assemble the plan's modules side by side, and `needed_next` too if that makes the caller wait."""
        merges = plan.merge_grid is not None
        key = plan.tile.module, plan.tile.slots, plan.features, merges, plan.classifies_mask
        if key not in self._loaded:
            requests = [attention_request(plan.tile, plan.features)]
            requests += [merge_request(plan.features.dtype)] if merges else []
            requests += [classifier_request(plan.features.mask)] if plan.classifies_mask else []
            modules = self.kernel.assemble(requests, expected=needed_next).wait()
            merge = modules[1].function("merge").launcher() if merges else None
            self._loaded[key] = Launchers(modules[0].function("attention").launcher(), merge)
        return self._loaded[key]
