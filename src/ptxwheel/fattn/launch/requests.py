"""The module and the JIT-time constants behind each kernel."""

from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.planning.tiles import Tile
from ptxwheel.loader.kernel import Request


def attention_request(tile: Tile, features: Features) -> Request:
    return tile.module, {**features.constants(), "SLOTS": tile.slots}


def merge_request(dtype: str) -> Request:
    return "merge", {"BFLOAT": dtype == "bfloat16"}


def append_request(dtype: str) -> Request:
    return "append", {"BFLOAT": dtype == "bfloat16"}


def classifier_request(mask: Element) -> Request:
    return "prepare_mask", {"MASK": mask}
