"""flash-attn 2.8's inference functions, with its arguments, defaults, shapes and meaning.

    from ptxwheel.flash_attn import flash_attn_func  # was: from flash_attn import flash_attn_func

Dropout and a backward pass raise UnsupportedError. `deterministic` is ignored: results always repeat.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.torch.calls import append, require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, refuse_dropout

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, head size]`. `causal` aligns to the bottom right."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` as `[batch, length, 2, heads, head size]`."""
    k, v = _unpack(kv, "kv", "batch, length")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` as `[batch, length, 3, heads, head size]`."""
    q, k, v = _unpack(qkv, "qkv", "batch, length")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on sequences packed as `[total, heads, head size]`. With `block_table`, k and v are pages."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(
        _sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), block_table=block_table
    )
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` as `[total, 2, heads, head size]`."""
    k, v = _unpack(kv, "kv", "total")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` as `[total, 3, heads, head size]`."""
    q, k, v = _unpack(qkv, "qkv", "total")
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(_sequences(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen))
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v`, rotated, into the caches at `cache_seqlens`, then attend to the caches.

    `cache_seqlens` itself is left as it is.
    """
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if q.dim() != 4 or k_cache.dim() != 4:
        raise ArgumentError(f"q and k_cache need four dimensions, but have {q.dim()} and {k_cache.dim()}")
    if block_table is None and cache_batch_idx is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    if isinstance(cache_seqlens, int | torch.SymInt):
        _check_room(cache_seqlens, k, k_cache, block_table)
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)

    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if k is None or v is None or cache_seqlens is None:
            raise ArgumentError("appending and rotary embedding need all of k, v and cache_seqlens")
        q, cache_seqlens = append(
            k_cache,
            v_cache,
            k,
            v,
            cache_seqlens,
            q=q,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved,
            rotate_q_in_sequence=bool(causal) or options["window"] is not None,
            block_table=block_table,
            kv_batch_index=cache_batch_idx,
        )
    return attention_of_any_head_size(
        q,
        k_cache,
        v_cache,
        kv_lengths=cache_seqlens,
        kv_starts=cache_leftpad,
        kv_batch_index=cache_batch_idx,
        block_table=block_table,
        num_splits=num_splits or None,
        return_lse=return_softmax_lse,
        **options,
    )


def _check_room(length: int, k: Tensor | None, k_cache: Tensor, block_table: Tensor | None) -> None:
    room = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    new = 0 if k is None else k.shape[1]
    if length < 0 or length + new > room:
        raise ArgumentError(
            f"cache_seqlens is {length} and k adds {new}, but the cache holds 0 to {room} keys"
        )


def _options(
    scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, slopes: Tensor | None
) -> dict[str, Any]:
    if len(window_size) != 2:
        raise ArgumentError(f"window_size must be (left, right), not {window_size!r}")
    left, right = window_size
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
    }


def _sequences(starts_q: Tensor, starts_k: Tensor, longest_q: Any, longest_k: Any) -> dict[str, Any]:
    # flash-attn also takes the maxima as tensors, and waits for their values.
    return {
        "cu_seqlens_q": starts_q,
        "cu_seqlens_k": starts_k,
        "max_seqlen_q": longest_q.item() if isinstance(longest_q, Tensor) else longest_q,
        "max_seqlen_k": longest_k.item() if isinstance(longest_k, Tensor) else longest_k,
    }


def _unpack(packed: Tensor, parts: str, outer: str) -> Any:
    require_tensors(**{parts: packed})
    if packed.dim() != len(outer.split(",")) + 3 or packed.shape[-3] != len(parts):
        raise ArgumentError(
            f"{parts} must be [{outer}, {len(parts)}, heads, head size], not {list(packed.shape)}"
        )
    return packed.unbind(-3)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, probs: bool, options: dict[str, Any]) -> Any:
    refuse_dropout(dropout_p, "dropout_p")
    require_tensors(q=q, k=k, v=v)
    if not probs:
        return attention_of_any_head_size(q, k, v, **options)
    # Without dropout, flash-attn's third result is empty too.
    return *attention_of_any_head_size(q, k, v, return_lse=True, **options), q.new_empty(0)
