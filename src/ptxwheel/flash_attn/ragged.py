"""The appends and rotations of FlashAttention-3 in which each token has a position of its own."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check.formats import SCALE_NAMES
from ptxwheel.flash_attn.arguments import capacity_of
from ptxwheel.flash_attn.ops.triton.rotary import rotated
from ptxwheel.torch.calls import append


def _places(x: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each packed token's sequence, its place within that, and whether it has a sequence at all."""
    tokens = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
    sequence = torch.bucketize(tokens, starts[1:-1].contiguous(), right=True)
    return sequence, tokens - starts[sequence], (tokens >= starts[0]) & (tokens < starts[-1])


def rotate(
    x: Tensor, starts: Tensor | None, first: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, steps: bool
) -> Tensor:
    """A copy of x, with each sequence rotated from its `first` position on, or all at it unless it `steps`.

    A token whose position the tables lack becomes NaN.
    """
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1] or not cos.shape[0]:
        raise ArgumentError(
            f"rotary_cos has shape {list(cos.shape)} and rotary_sin {list(sin.shape)}: both must be "
            f"[positions, at most {x.shape[-1] // 2}], which is half of a head"
        )
    if starts is None:
        positions = first[:, None] + torch.arange(x.shape[1], device=x.device) * steps
    else:
        sequence, place, _ = _places(x, starts)
        positions = first[sequence] + place * steps
    rows = positions.clamp(0, cos.shape[0] - 1)
    turned = rotated(x, cos[rows].where((rows == positions)[..., None], torch.nan), sin[rows], interleaved)
    return torch.cat([turned.to(x.dtype), x[..., turned.shape[-1] :]], dim=-1)


def append_packed(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, starts: Tensor, lengths: Tensor, **options: Any
) -> Tensor:
    """`append` for new keys of `[total, heads, head size]`. To the kernel, each token is a sequence.

    Returns the new lengths, with -1 for a sequence whose tokens did not all fit.
    """
    sequence, place, is_inside = _places(k, starts)
    counts, rows = starts.diff(), options["kv_batch_index"]
    capacity = capacity_of(k_cache, options["block_table"])
    fits = (lengths >= 0) & (counts >= 0) & (lengths <= capacity - counts)
    positions = (lengths[sequence] + place).where(is_inside & fits[sequence], -1)
    options["kv_batch_index"] = sequence.int() if rows is None else rows[sequence]
    for name in SCALE_NAMES:
        if isinstance(scale := options[name], Tensor) and scale.dim() == 2 and len(scale) == len(lengths):
            options[name] = scale[sequence]
    _, ends = append(k_cache, v_cache, k[:, None], v[:, None], positions, **options)
    failures = torch.zeros_like(lengths).index_add_(0, sequence, (is_inside & (ends < 0)).int())
    return (lengths + counts).where(fits & (failures == 0), -1)
