"""`torch.nn.functional.scaled_dot_product_attention` over fattn."""

import math

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch.calls import require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, autocast, refuse_dropout


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, for fp16 and bf16 inference.

    Tensors are `[..., heads, length, head size]`, and `is_causal` aligns to the top left.
    `attn_mask` may also come from `prepare_mask`.
    """
    refuse_dropout(dropout_p, "dropout_p")
    require_tensors(query=query, key=key, value=value)
    query, key, value = autocast(query, key, value)
    if _is_plain(query, key, value, enable_gqa):
        return _attend(query, key, value, attn_mask, is_causal, scale)

    outer, query, key, value = _broadcast(query, key, value, enable_gqa)
    if isinstance(attn_mask, Tensor) and len(outer) > 2 and attn_mask.dim() > 3:
        attn_mask = attn_mask.expand(*outer[:-1], -1, -1, -1).flatten(0, -4)
    out = _attend(query, key, value, attn_mask, is_causal, scale)
    return out.reshape(*outer, *out.shape[2:])


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    heads_fit = q[1] == k[1] or k[1] == 1 or (enable_gqa and q[1] > 1)
    return bool(q[0] == k[0] == v[0] and k[1] == v[1] and heads_fit)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: object, is_causal: bool, scale: float | None
) -> Tensor:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # fattn aligns to the bottom right, so the top left's diagonal lies this many keys further right.
    shift = q.shape[1] - k.shape[1]
    if not is_causal or shift == 0:
        out = attention_of_any_head_size(q, k, v, mask=mask, scale=scale, causal=is_causal)
    elif shift > 0:
        out = attention_of_any_head_size(q, k, v, mask=mask, scale=scale, window=(-1, shift))
    else:
        # No query sees a key past its own index, so those keys are cut off on the device.
        lengths = q.new_full(q.shape[:1], q.shape[1], dtype=torch.int32)
        out = attention_of_any_head_size(q, k, v, mask=mask, scale=scale, causal=True, kv_lengths=lengths)
    return out.transpose(1, 2)


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The result's dimensions before its last two, and the tensors as [batch, heads, length, size]."""
    given = [tuple(x.shape) for x in (query, key, value)]
    rank = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ArgumentError(f"query, key and value need at least two dimensions, but have shapes {given}")
    query, key, value = [x[(None,) * (max(rank, 4) - x.dim())] for x in (query, key, value)]

    counts = [x.shape[-3] for x in (query, key, value)]
    heads = max(counts)
    if enable_gqa and any(count == 0 or counts[0] % count for count in counts):
        raise ArgumentError(f"key's and value's heads must divide query's, but they have shapes {given}")
    if not enable_gqa and any(count not in (1, heads) for count in counts):
        raise ArgumentError(
            f"query, key and value have shapes {given}: for grouped heads, pass enable_gqa=True"
        )
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])

    batches = [x.shape[:-3] for x in (query, key, value)]
    if any(a != b and 1 not in (a, b) for sizes in zip(*batches, strict=True) for a in sizes for b in sizes):
        raise ArgumentError(f"the batch dimensions of query, key and value do not broadcast: {given}")
    batch = torch.broadcast_shapes(*batches)

    def spread(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, -1, -1).flatten(0, -4)

    outer = (*batch, heads)
    return (
        outer[len(outer) + 2 - rank :],
        spread(query, heads),
        spread(key, kv_heads),
        spread(value, kv_heads),
    )
