"""Rotary position embedding, in PyTorch's own operations. Gradients flow through it."""

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate the leading columns of `[batch, length, heads, size]`, or of `[total, heads, size]` if packed.

    `cos` and `sin` are `[positions, half of the rotated columns]`. Each sequence starts at its offset.
    `conjugate` rotates the other way. The arithmetic is in fp32 or wider.
    """
    rank, width = 4 if cu_seqlens is None else 3, 2 * cos.shape[-1]
    if x.dim() != rank or cos.dim() != 2 or cos.shape != sin.shape or width > x.shape[-1]:
        raise ArgumentError(
            f"x has shape {list(x.shape)}, cos {list(cos.shape)} and sin {list(sin.shape)}: x needs {rank} "
            "dimensions, and both tables must be [positions, at most half of x's head size]"
        )
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    first = 0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    if first < 0 or first + longest > cos.shape[0]:
        raise ArgumentError(
            f"cos and sin have {cos.shape[0]} positions, but {first} to {first + longest} are needed"
        )
    if cu_seqlens is None and not isinstance(seqlen_offsets, Tensor):
        positions = slice(first, first + longest)
    else:
        positions = _positions(x, seqlen_offsets, cu_seqlens)

    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[positions].unsqueeze(-2).to(wide), sin[positions].unsqueeze(-2).to(wide)
    sin = -sin if conjugate else sin
    columns = x[..., :width].to(wide)
    a, b = (columns[..., 0::2], columns[..., 1::2]) if interleaved else columns.chunk(2, dim=-1)
    rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if interleaved else -2).flatten(-2)
    out = x if inplace else x.clone()
    out[..., :width] = rotated
    return out


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    if starts is None:
        return torch.arange(x.shape[1], device=x.device) + torch.as_tensor(offsets).reshape(-1, 1)
    rows = torch.arange(x.shape[0], dtype=starts.dtype, device=x.device)
    sequence = torch.bucketize(rows, starts[1:-1].contiguous(), right=True)
    if isinstance(offsets, Tensor):
        offsets = offsets.expand(starts.shape[0] - 1)[sequence]
    # Rows after the last sequence belong to none, and must not index past the tables.
    return torch.where(rows < starts[-1], rows - starts[sequence] + offsets, 0)
