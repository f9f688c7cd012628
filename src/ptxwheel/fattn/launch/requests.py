"""The module and the JIT-time constants behind each kernel."""

from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.formats import Row
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.loader.kernel import Request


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
