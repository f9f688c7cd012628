"""Turns fattn's options into the plain values and tensors that an operator can take."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ptxwheel.errors import ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.fattn.check.dropout import check_seed_number
from ptxwheel.fattn.check.formats import SCALE_NAMES, check_kv_format
from ptxwheel.torch import callers_names, modes

_SEEDS = 2**62


def new_seed(q: Tensor) -> Tensor:
    """A seed from torch's generator, drawn on q's device.

    It is a node of its own in a compiled graph, which can therefore not merge two calls of attention.
    """
    if torch.compiler.is_compiling() and modes.recomputes_to_save_memory():
        # The backward pass may draw it again, and only for a checkpoint is the generator restored first.
        return checkpoint(_draw_by_aten, q, use_reentrant=False)
    return torch.randint(_SEEDS, (1,), dtype=torch.int64, device=q.device)


def _draw_by_aten(like: Tensor) -> Tensor:
    """Inductor would replace `randint` with a generator of its own, which a checkpoint does not restore."""
    return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=like.device), _SEEDS)


def operands(options: dict[str, Any], like: Tensor) -> dict[str, Any]:
    """Rewrites `options` in place. Numbers that may change between calls go to the device of `like`."""
    for name in ("scale", "softcap", "dropout"):
        # torch would read it as a number, and lose its gradient.
        if isinstance(value := options.get(name), Tensor) and modes.wants_gradient([value]):
            raise UnsupportedError(f"{name} requires a gradient, but is read as a plain number: detach it")
    if names := options.pop("names", None):
        options["names"] = callers_names.as_text(names)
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
