"""flash-attn's `S_dmask`: the attention weights, with the dropout pattern in their signs.

It is for tests and debugging. PyTorch computes it beside the kernels, which never form the weights.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.integers import round_up

_LENGTH_STEP = 128  # flash-attn pads both lengths to a multiple of this
_WORD = 0xFFFFFFFF


def signed_weights(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """`[batch, heads, queries, keys]` of exp(score - the row's highest), negative where it is dropped."""
    if options.get("block_table") is not None:
        raise UnsupportedError("ptxwheel returns no dropout pattern for a paged cache: pass plain k and v")
    dtype, scale = q.dtype, q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    q, query_counts = _as_batch(q, options.get("cu_seqlens_q"), options.get("max_seqlen_q"))
    k, key_counts = _as_batch(k, options.get("cu_seqlens_k"), options.get("max_seqlen_k"))
    if options.get("kv_lengths") is not None:
        key_counts = options["kv_lengths"].view(-1, 1, 1, 1)
    query = torch.arange(q.shape[2], device=q.device)[:, None]
    key = torch.arange(k.shape[2], device=q.device)
    ahead = key - (query + key_counts - query_counts)

    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT * scale
    if cap := options["softcap"]:
        scores = cap * (scores / cap).tanh()
    if options["alibi_slopes"] is not None:
        scores = scores - options["alibi_slopes"].detach()[..., None, None] * ahead.abs()

    visible = (query < query_counts) & (key < key_counts)
    if options.get("kv_starts") is not None:
        visible = visible & (key >= options["kv_starts"].view(-1, 1, 1, 1))
    left, right = options["window"] or (-1, -1)
    if left >= 0:
        visible = visible & (ahead >= -left)
    if options["causal"] or right >= 0:
        visible = visible & (ahead <= (0 if options["causal"] else right))

    scores = scores.masked_fill(~visible, -math.inf)
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps  # a weight of 0 could not show a sign
    weights = (scores - scores.amax(-1, keepdim=True)).exp().clamp(min=least)
    dropped = _random_bits(options["seed"], *scores.shape) < round(options["dropout"] * 2**16)
    return torch.where(dropped, -weights, weights).masked_fill(~visible, 0).to(dtype)


def _as_batch(x: Tensor, starts: Tensor | None, longest: Any) -> tuple[Tensor, Any]:
    """As fp32 `[batch, heads, padded length, size]`, with the lengths in a form that broadcasts to scores."""
    x = x.detach().float()
    length = max(round_up(x.shape[1] if starts is None else longest, _LENGTH_STEP), _LENGTH_STEP)
    if starts is None:
        return torch.nn.functional.pad(x.transpose(1, 2), (0, 0, 0, length - x.shape[1])), x.shape[1]
    tokens = starts[:-1, None] + torch.arange(length, device=x.device)
    x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, length))[tokens]
    return x.transpose(1, 2), starts.diff().view(-1, 1, 1, 1)


def _random_bits(seed: Tensor, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """Each weight's 16 bits of Philox, as docs/training.md defines them. A counter serves eight keys."""
    extents = [torch.arange(count, device=seed.device) for count in (batch, heads, queries, keys // 8)]
    d, c, b, a = torch.meshgrid(*extents, indexing="ij")
    for step in range(7):
        low_key, high_key = (seed + step * 0x9E3779B9) & _WORD, ((seed >> 32) + step * 0xBB67AE85) & _WORD
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32 & _WORD) ^ b ^ low_key, (first >> 32 & _WORD) ^ d ^ high_key
        b, d = second & _WORD, first & _WORD
    words = torch.stack([each.reshape(batch, heads, queries, keys // 32, 4) for each in (a, b, c, d)], dim=-2)
    return torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(3)
