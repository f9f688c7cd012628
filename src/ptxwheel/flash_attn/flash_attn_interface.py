"""flash-attn 2.8's inference functions, with its arguments, defaults, shapes and meaning.

Dropout and a backward pass raise UnsupportedError. `deterministic` is ignored: results always repeat.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ptxwheel.flash_attn.arguments import (
    no_backward,
    refuse_dropout,
    scoring,
    sequences,
    unpack,
    update_cache,
)
from ptxwheel.torch.calls import require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, number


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
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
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
    k, v = unpack(kv, "kv", "batch, length")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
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
    q, k, v = unpack(qkv, "qkv", "batch, length")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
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
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), block_table=block_table)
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
    k, v = unpack(kv, "kv", "total")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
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
    q, k, v = unpack(qkv, "qkv", "total")
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(sequences(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen))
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
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(
        kv_lengths=cache_seqlens,
        kv_starts=cache_leftpad,
        kv_batch_index=cache_batch_idx,
        block_table=block_table,
        num_splits=number(num_splits, "num_splits") or None,
    )
    tensors = update_cache(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, options)
    return attention_of_any_head_size(*tensors, return_lse=return_softmax_lse, **options)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What ring attention and diffusers call: (output, log-sum-exp, no probabilities, no generator state)."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return *_attend(q, k, v, dropout_p, True, options), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` on packed sequences, whose keys run from `leftpad_k` up to `seqused_k`."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(block_table=block_table, kv_starts=leftpad_k, kv_lengths=seqused_k)
    return *_attend(q, k, v, dropout_p, True, options), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(*arguments: Any, **options: Any) -> NoReturn:
    """Libraries import this beside the forward pass, also for inference. Calling it raises."""
    raise no_backward()


_flash_attn_varlen_backward = _flash_attn_backward

# flash-attn's forms for `torch.compile`. Ours need no others.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _wrapped_flash_attn_varlen_backward = _flash_attn_backward


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, probs: bool, options: dict[str, Any]) -> Any:
    refuse_dropout(dropout_p)
    require_tensors(q=q, k=k, v=v)
    if not probs:
        return attention_of_any_head_size(q, k, v, **options)
    # Without dropout, flash-attn's third result is empty too.
    return *attention_of_any_head_size(q, k, v, return_lse=True, **options), q.new_empty(0)
