"""The module and the JIT-time constants behind each kernel, and the kernels that are loaded for a plan."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ptxwheel.devices import Dimensions
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.formats import Row
from ptxwheel.fattn.planning.overrides import Table
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.launch.module import Module
from ptxwheel.loader.kernel import Kernel, Request


def attention_request(tile: Tile, features: Features) -> Request:
    constants = {**features.constants(), "SLOTS": tile.slots, **dict(tile.constants)}
    if tile.family == "wgmma":
        constants["DROPS"] = features.dropout
    # Their defaults mean the module's own sizes, for which the build has already found the dead code.
    if (constants.get("K_HEAD"), constants.get("V_HEAD")) == (tile.qk_size, tile.v_size):
        del constants["K_HEAD"], constants["V_HEAD"]
    return tile.module, constants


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
    check_order: Callable[..., None] | None


class Functions:
    """Loads the kernels of one device, and gives the functions that launch them."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._loaded: dict[object, list[Module]] = {}

    def planner(self, table: Table) -> Planner:
        kernel, addons = self.kernel, None
        if kernel.addons:
            from ptxwheel.fattn.launch.seals import addons_of

            addons = addons_of(kernel, table)
        return Planner(kernel.bundle.exports(kernel.target), kernel.properties, table, addons)

    def exports(self, module: str) -> Mapping[str, int]:
        return self.kernel.info(module).exports

    def launcher(self, module: Module, function: str, plan: Plan | None = None) -> Callable[..., None]:
        """It takes the arguments of `Function.launch`. `plan` is given with the attention kernel."""
        return module.function(function).launcher()

    def launcher_of(self, request: Request, function: str) -> Callable[..., None]:
        name, constants = request
        return self.launcher(self.kernel.module(name, **constants), function)

    def load(self, plan: Plan, needed_next: Iterable[Request]) -> Launchers:
        """Assemble the plan's modules side by side, and `needed_next` too if that makes the caller wait."""
        merges = plan.merge_grid is not None
        key = plan.tile, plan.features, merges or plan.checks_order, plan.classifies_mask
        if key not in self._loaded:
            requests = [attention_request(plan.tile, plan.features)]
            requests += [merge_request(plan.features.dtype)] if merges or plan.checks_order else []
            requests += [classifier_request(plan.features.mask)] if plan.classifies_mask else []
            self._loaded[key] = self.kernel.assemble(requests, expected=needed_next).wait()
        modules = self._loaded[key]
        merge = self.launcher(modules[1], "merge") if merges else None
        check_order = self.launcher(modules[1], "check_order") if plan.checks_order else None
        return Launchers(self.launcher(modules[0], "attention", plan), merge, check_order)
