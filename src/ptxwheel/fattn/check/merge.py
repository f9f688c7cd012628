"""Checks the arguments of `merge`."""

from collections.abc import Sequence
from typing import NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.layout import FLOAT_TYPES, MAX_COUNT, ArrayLayout, require_at_most
from ptxwheel.fattn.check.options import check_heads_first


class Result(NamedTuple):
    out: ArrayLayout
    lse: ArrayLayout


def check_parts(outs: object, lses: object) -> None:
    if not isinstance(outs, list | tuple) or not isinstance(lses, list | tuple):
        name, given = ("lses", lses) if isinstance(outs, list | tuple) else ("outs", outs)
        raise ArgumentTypeError(
            f"{name} must be a list or tuple with an array for each part, not {type(given).__name__}. "
            f"If the parts are stacked, pass list({name})."
        )
    if not outs or len(outs) != len(lses):
        raise ArgumentError(
            f"outs has {len(outs)} arrays and lses has {len(lses)}: pass one of each for every part."
        )


class MergeCall:
    """A valid call of `merge`. `shape` is [batch, length, heads, head size], with a batch of 1 if packed."""

    def __init__(self, parts: Sequence[Result], layout: object) -> None:
        self.parts, first = parts, parts[0].out
        self.heads_first = check_heads_first(layout, "layout")
        packed = len(first.shape) == 3 and not self.heads_first
        axes = (
            "batch, heads, length"
            if self.heads_first
            else "total, heads"
            if packed
            else "batch, length, heads"
        )
        first.require_type(*FLOAT_TYPES).require_shape(f"{axes}, head size", [None] * (4 - packed))
        self.shape = batch, queries, heads, size = first.with_heads_third(self.heads_first).shape
        self.lse_shape = (batch, heads, queries)[packed:]
        for out, lse in parts:
            out.require_type(*FLOAT_TYPES).require_shape(f"{axes}, head size", first.shape)
            lse.require_type("float32")
            lse.require_shape("heads, total" if packed else "batch, heads, length", self.lse_shape)
        self.rows = batch * queries * heads
        require_at_most(self.rows, MAX_COUNT // 2, "The number of tokens times heads")
        require_at_most(size, MAX_COUNT // 2, "The head size")
        if not size:
            raise ArgumentError(f"{first.name} has a head size of 0: pass attention's outputs.")

    def new_result(self, dtype: str) -> Result:
        out = ArrayLayout.contiguous("out", self.parts[0].out.shape, dtype)
        return Result(out, ArrayLayout.contiguous("lse", self.lse_shape, "float32"))
