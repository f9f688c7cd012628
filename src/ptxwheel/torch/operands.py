"""Turns fattn's options into the plain values and tensors that an operator can take."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentTypeError
from ptxwheel.fattn import PreparedMask
from ptxwheel.fattn.check.dropout import check_seed_number
from ptxwheel.fattn.check.formats import SCALE_NAMES, check_kv_format


def new_seed(q: Tensor) -> Tensor:
    """A seed from torch's generator, drawn on q's device.

    It is a node of its own in a compiled graph, which can therefore neither merge two calls of attention
    nor repeat one with another pattern.
    """
    return torch.randint(2**62, (1,), dtype=torch.int64, device=q.device)


def operands(options: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """Rewrites `options` in place. Numbers that may change between calls go to the device of `like`."""
    if isinstance(mask := options.get("mask"), PreparedMask):
        options.update(mask=mask.values, mask_classes=mask.classes, mask_shape=mask.shape)
    if (formats := options.pop("kv_format", None)) is not None:
        check_kv_format(formats)
        options["k_format"], options["v_format"] = (formats, formats) if isinstance(formats, str) else formats
    if (seed := options.get("seed")) is not None and not isinstance(seed, Tensor):
        if not isinstance(seed, (numbers.Integral, torch.SymInt)):
            raise ArgumentTypeError(f"seed must be an int or an int64 tensor of one element, not {seed!r}")
        options["seed"] = like.new_full((1,), _as_int64(seed), dtype=torch.int64)
    for name in SCALE_NAMES:
        if (scale := options.get(name)) is not None and not isinstance(scale, Tensor):
            if not isinstance(scale, (numbers.Real, torch.SymFloat)):
                raise ArgumentTypeError(f"{name} must be a number or an fp32 tensor, not {scale!r}")
            options[name] = like.new_full((1,), scale, dtype=torch.float32)
    return options


def _as_int64(seed: Any) -> Any:
    return seed if -(2**63) <= seed <= 2**63 - 1 else check_seed_number(int(seed)) - 2**64
