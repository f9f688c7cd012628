"""flash-attn 2.8's functions, with its arguments, defaults, shapes and meaning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.flash_attn.arguments import (
    CACHE_NAMES,
    NAMES,
    USED_KEYS_NAMES,
    scoring,
    sequences,
    unpack,
    update_cache,
    use_keys,
    write_gradients,
)
from ptxwheel.flash_attn.probabilities import signed_weights
from ptxwheel.torch.attention_ops.arguments import new_seed
from ptxwheel.torch.calls import require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, number

USE_TRITON_ROCM = False

_ONE_PACKING_NAMES = {
    **NAMES,
    "cu_seqlens_q": "cu_seqlens",
    "cu_seqlens_k": "cu_seqlens",
    "max_seqlen_q": "max_seqlen",
    "max_seqlen_k": "max_seqlen",
}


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
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
    longest = number(max_seqlen, "max_seqlen")
    options.update(sequences(cu_seqlens, cu_seqlens, longest, longest), names=_ONE_PACKING_NAMES)
    return _attend(q, k, v, dropout_p, deterministic, return_attn_probs, options)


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
        names=CACHE_NAMES,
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
    """What ring attention and diffusers call: (output, log-sum-exp, S_dmask, generator state)."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward_with_state(q, k, v, dropout_p, return_softmax, options)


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
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` on packed sequences, whose keys run from `leftpad_k` up to `seqused_k`."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(
        block_table=block_table,
        kv_starts=leftpad_k,
        kv_lengths=seqused_k,
        num_splits=num_splits or None,
        names=USED_KEYS_NAMES,
    )
    k, v = use_keys(q, k, v, options, drops=bool(dropout_p))
    return _forward_with_state(q, k, v, dropout_p, return_softmax, options)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. As ring attention needs, `out` and `softmax_lse` may cover more keys than k."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(_same_dropout(dropout_p, rng_state), deterministic=bool(deterministic))
    return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` on packed sequences."""
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(_same_dropout(dropout_p, rng_state), deterministic=bool(deterministic))
    return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share one maximum in `S_dmask`. Here a whole row does."""
    return 2**30


# flash-attn's forms for `torch.compile`. Ours need no others.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: Any, deterministic: Any, probs: bool, options: dict[str, Any]
) -> Any:
    require_tensors(q=q, k=k, v=v)
    if dropout_p:
        options.update(dropout=number(dropout_p, "dropout_p"), seed=new_seed(q))
    if deterministic:
        options["deterministic"] = True
    if not probs:
        return attention_of_any_head_size(q, k, v, **options)
    out, lse = attention_of_any_head_size(q, k, v, **options, return_lse=True)
    # Without dropout, flash-attn's third result is empty too.
    return out, lse, signed_weights(q, k, options) if dropout_p else q.new_empty(0)


def _forward_with_state(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: Any, probs: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The generator's state is the seed, which `_attend` leaves in `options`, and an offset of 0."""
    options["return_lse"] = True
    out, lse = _attend(q, k, v, dropout_p, False, False, options)
    if not dropout_p:
        return out, lse, q.new_empty(0), q.new_zeros(2, dtype=torch.int64)
    state = torch.nn.functional.pad(options["seed"], (0, 1))
    return out, lse, signed_weights(q, k, options) if probs else q.new_empty(0), state


def _same_dropout(dropout_p: Any, state: Tensor | None) -> dict[str, Any]:
    if not dropout_p:
        return {}
    if state is None:
        raise ArgumentError("with dropout_p, rng_state must be the fourth result of the forward function")
    return {"dropout": number(dropout_p, "dropout_p"), "seed": state[:1]}
