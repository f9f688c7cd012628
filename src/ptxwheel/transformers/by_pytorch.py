"""The same attention in PyTorch's own operations, for the calls that the kernels do not cover."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ptxwheel.torch.fallback import pytorch_attention
from ptxwheel.torch.mask_tensors import restricted
from ptxwheel.torch.modes import autocast_type


def attention_by_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> Tensor:
    """`[batch, heads, length, size]` in, `[batch, length, heads, size]` out. The options are fattn's."""
    if options.get("cu_seqlens_q") is not None:
        batch, _, queries, _ = q.shape
        q, k, v = [x.transpose(0, 1).flatten(1, 2)[None] for x in (q, k, v)]
        visible = _visible_when_packed(q.shape[2], k.shape[2], options)
        return _attend(q, k, v, visible, False, sinks, dropout, options)[0].unflatten(0, (batch, queries))

    queries, keys = q.shape[2], k.shape[2]
    causal, window, lengths = options["causal"], options["window"], options.get("kv_lengths")
    is_simple = window is None and lengths is None
    if is_simple and (not causal or queries == 1):
        return _attend(q, k, v, mask, False, sinks, dropout, options)
    if is_simple and queries == keys and mask is None and sinks is None and not options["softcap"]:
        return _attend(q, k, v, None, True, None, dropout, options)
    mask = restricted(mask, visible_keys(queries, keys, causal, window, lengths, q.device))
    return _attend(q, k, v, mask, False, sinks, dropout, options)


def visible_keys(
    queries: int,
    keys: int,
    causal: bool,
    window: tuple[int, int] | None,
    kv_lengths: Tensor | None,
    device: Any,
) -> Tensor:
    """A boolean mask of `[batch or 1, 1, queries, keys]`, with the last query at the last filled key."""
    filled = keys if kv_lengths is None else kv_lengths[:, None, None, None]
    positions = torch.arange(queries, device=device)[None, None, :, None] + (filled - queries)
    columns = torch.arange(keys, device=device)
    return _within_window(columns, positions, causal, window) & (columns < filled)


def _within_window(
    columns: Tensor, positions: Tensor, causal: bool, window: tuple[int, int] | None
) -> Tensor:
    left, right = window or (-1, -1)
    right = 0 if causal else right
    visible = columns <= positions + right if right >= 0 else (columns >= 0) | (positions >= 0)
    return visible & (columns >= positions - left) if left >= 0 else visible


def _visible_when_packed(queries: int, keys: int, options: dict[str, Any]) -> Tensor:
    q_ends, k_ends = options["cu_seqlens_q"][1:].contiguous(), options["cu_seqlens_k"][1:].contiguous()
    rows, columns = (
        torch.arange(count, dtype=torch.int32, device=q_ends.device) for count in (queries, keys)
    )
    q_sequence, k_sequence = (
        torch.bucketize(rows, q_ends, right=True),
        torch.bucketize(columns, k_ends, right=True),
    )
    positions = rows + (k_ends - q_ends)[q_sequence.clamp(max=q_ends.shape[0] - 1)]
    within = _within_window(columns, positions[:, None], options["causal"], options["window"])
    return within & (q_sequence[:, None] == k_sequence)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    sinks: Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> Tensor:
    """Like the kernels, this adds the mask and sums the scores in at least fp32."""
    scale, softcap, dtype = options["scale"], options["softcap"], v.dtype
    if k.shape[1] != q.shape[1]:  # with grouped heads, PyTorch's memory-saving kernel would be passed over
        k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v)]
    is_plain = sinks is None and not softcap
    if not is_plain or (mask is not None and mask.dtype not in (torch.bool, dtype)):
        q, k, v = [x.to(torch.promote_types(dtype, torch.float32)) for x in (q, k, v)]
    with without_autocast(q):
        if is_plain:
            mask = mask if mask is None or mask.dtype == torch.bool else mask.to(q.dtype)
            out = pytorch_attention(q, k, v, mask, dropout, is_causal, scale=scale)
        else:
            out = torch.nn.functional.dropout(_weights(q, k, mask, sinks, scale, softcap), dropout) @ v
    return out.to(dtype).transpose(1, 2).contiguous()


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if autocast_type(like) is None else torch.autocast(like.device.type, enabled=False)


def _weights(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        # A finite floor keeps a row that sees nothing from becoming NaN.
        hidden = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        scores = hidden.clamp(min=torch.finfo(scores.dtype).min)
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.dim() == 1 else sinks
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:3], -1)], dim=-1)
    return scores.softmax(-1)[..., : k.shape[2]]
