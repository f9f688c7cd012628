"""flash-attn's rotary position embedding: the functions and the module. Gradients flow through them."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.flash_attn.ops.triton.rotary import apply_rotary, changed_in_place, rotate_in_place


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of columns (a, b) becomes (-b, a)."""
    pairs, axis = (x.unflatten(-1, (-1, 2)), -1) if interleaved else (x.unflatten(-1, (2, -1)), -2)
    a, b = pairs.unbind(axis)
    return torch.stack([-b, a], dim=axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In the tensors' own type, with tables of `[length, pairs]` or `[batch, length, pairs]`."""
    cos, sin = [
        (table.repeat_interleave(2, dim=-1) if interleaved else table.tile(2)).unsqueeze(-2)
        for table in (cos, sin)
    ]
    turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], dim=-1)
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], dim=-1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate `[batch, length, heads, size]`, or `[total, heads, size]` with `cu_seqlens`.

    `interleaved` pairs neighbouring columns. Otherwise the two halves of the rotated columns are paired.
    """
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, within `[batch, length, 3, heads, size]`.

    With `num_heads_q`, `qkv` may be `[batch, length, q's heads + k's heads + v's heads, size]`.
    """
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q_part: Any = 0
        k_part: Any = 1
    elif qkv.dim() == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        q_part, k_part = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    else:
        raise ArgumentError(
            f"qkv has shape {list(qkv.shape)}, and must be [batch, length, 3, heads, head size], "
            "or [batch, length, num_heads_q + 2 * kv heads, head size] with num_heads_q given"
        )
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k

    def rotate(target: Tensor) -> None:
        rotate_in_place(target[:, :, q_part], cos, sin, seqlen_offsets, interleaved)
        rotate_in_place(target[:, :, k_part], *for_k, seqlen_offsets, interleaved)

    return changed_in_place(qkv, rotate)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate k in place, within `[batch, length, 2, heads, size]`."""
    return changed_in_place(kv, lambda x: rotate_in_place(x[:, :, 0], cos, sin, seqlen_offsets, interleaved))


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Rotates the first `dim` columns of q and k in place. `scale_base` turns on xPos scaling.

    Models subclass this and read its tables, so the private names are flash-attn's too.
    """

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = None if scale_base is None else (self._column_fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Takes `qkv` as `apply_rotary_emb_qkv_` does. With `kv`, `qkv` is q alone, and both are returned.

        With a tensor of offsets, pass `max_seqlen`, or the call waits for the GPU to learn the largest.
        """
        if max_seqlen is None:
            offset = int(seqlen_offset.max()) if isinstance(seqlen_offset, Tensor) else seqlen_offset
            max_seqlen = offset + qkv.shape[1]
        self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)

    def _column_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._column_fractions(device)).reciprocal()

    def _tables_serve(self, length: int, device: Any, dtype: Any) -> bool:
        table = self._cos_cached
        if table is None or length > self._seq_len_cached or (table.device, table.dtype) != (device, dtype):
            return False
        return not (self.training and table.is_inference())  # autograd could not save it

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        if self._tables_serve(seqlen, device, dtype):
            return
        self._seq_len_cached = seqlen
        # Casting a model casts its buffers, and 16 bits are too few for an angle at a late position.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=frequencies.device)[:, None]
        cos, sin = (positions * frequencies).cos(), (positions * frequencies).sin()
        if self.scale is not None:
            gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
