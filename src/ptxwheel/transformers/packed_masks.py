"""Recognises the mask of a packed batch, which transformers describes only by nesting functions.

Any function that is not exactly one of those below is left to transformers, which writes it out.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils


class Packing(NamedTuple):
    """Sequences that lie one after another in the rows of a batch."""

    numbers: Tensor  # [batch, length]: each token's sequence, counted within its row
    starts: Tensor  # in the flattened batch, followed by its length
    longest: int

    def to(self, device: Any) -> "Packing":
        return Packing(self.numbers.to(device), self.starts.to(device), self.longest)


def recognise(function: Any) -> tuple[Tensor, int | None] | None:
    """For causal attention within packed sequences: each token's sequence, and any window's size."""
    parts = _made_by(function, "and_masks").get("mask_functions", ())
    if len(parts) != 2:
        return None
    numbers = _made_by(parts[1], "packed_sequence_mask_function").get("packed_sequence_mask")
    # Within a sequence, position IDs count up as the indices do.
    within = _made_by(parts[0], "remap_positions_for_packed_sequence").get("mask_function", parts[0])
    window = None
    if len(parts := _made_by(within, "and_masks").get("mask_functions", ())) == 2:
        window = _made_by(parts[0], "sliding_window_overlay").get("sliding_window")
        within = parts[1] if type(window) is int and window > 0 else None
    return (numbers, window) if numbers is not None and within is masking_utils.causal_mask_function else None


def packing_of(numbers: Tensor) -> Packing | None:
    """None if each row is one sequence. This waits for the device."""
    is_first = numbers.diff(prepend=numbers[:, :1] - 1) != 0
    starts = torch.nn.functional.pad(is_first.flatten(), (0, 1), value=True).nonzero().flatten().int()
    if starts.shape[0] == numbers.shape[0] + 1:
        return None
    return Packing(numbers, starts, int(starts.diff().max()))


def _made_by(function: Any, maker: str) -> dict[str, Any]:
    """The arguments from which transformers' function `maker` made this one. Empty if it did not."""
    constants = getattr(getattr(getattr(masking_utils, maker, None), "__code__", None), "co_consts", ())
    if not inspect.isfunction(function) or function.__code__ not in constants:
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
