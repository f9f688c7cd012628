"""Rotary position embedding, in PyTorch's own operations. Gradients flow through it."""

import contextlib
from collections.abc import Callable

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

    def rotate(target: Tensor) -> None:
        rotate_in_place(target, cos, sin, seqlen_offsets, interleaved, cu_seqlens, max_seqlen, conjugate)

    if inplace:
        return changed_in_place(x, rotate)
    out = x.clone()
    rotate(out)
    return out


def changed_in_place(x: Tensor, change: Callable[[Tensor], None]) -> Tensor:
    """Apply a change to x, even where autograd forbids it: to a leaf, or to a result of `unbind` or `split`.

    As in flash-attn, x then has the new values, and only the tensor that is returned has the right gradient.
    """
    if not (torch.is_grad_enabled() and x.requires_grad):
        change(x)
        return x
    if not x.is_leaf:
        with contextlib.suppress(RuntimeError):  # raised before anything is written; any other recurs below
            change(x)
            return x
    out = x.clone()
    change(out)
    x.data.copy_(out.detach())
    return out


def rotate_in_place(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor,
    interleaved: bool,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    conjugate: bool = False,
) -> None:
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

    x[..., :width] = rotated(x, cos[positions], -sin[positions] if conjugate else sin[positions], interleaved)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x's leading columns, in fp32 or wider. The tables have a row for each of its tokens."""
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    columns = x[..., : 2 * cos.shape[-1]].to(wide)
    a, b = (columns[..., 0::2], columns[..., 1::2]) if interleaved else columns.chunk(2, dim=-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if interleaved else -2).flatten(-2)


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    if starts is None:
        return torch.arange(x.shape[1], device=x.device) + torch.as_tensor(offsets).reshape(-1, 1)
    rows = torch.arange(x.shape[0], dtype=starts.dtype, device=x.device)
    sequence = torch.bucketize(rows, starts[1:-1].contiguous(), right=True)
    if isinstance(offsets, Tensor):
        offsets = offsets.expand(starts.shape[0] - 1)[sequence]
    # Rows after the last sequence belong to none, and must not index past the tables.
    return torch.where(rows < starts[-1], rows - starts[sequence] + offsets, 0)
