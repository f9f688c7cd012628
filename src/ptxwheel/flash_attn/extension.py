"""`flash_attn_2_cuda`: the functions of flash-attn's compiled module, which xformers calls directly."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.flash_attn.arguments import (
    CACHE_NAMES,
    USED_KEYS_NAMES,
    scoring,
    sequences,
    use_keys,
    write_gradients,
    write_into,
)
from ptxwheel.flash_attn.kv_cache import update_cache
from ptxwheel.flash_attn.probabilities import signed_weights
from ptxwheel.torch.attention_ops.arguments import new_seed
from ptxwheel.torch.calls import require_tensors
from ptxwheel.torch.compatibility import attention_of_any_head_size, number

Results = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: None = None,
) -> Results:
    """(output, log-sum-exp, S_dmask, generator state)."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(q, k, v, out, p_dropout, return_softmax, gen, options)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: None = None,
    num_splits: int = 0,
) -> Results:
    """`fwd` on packed sequences, whose keys run from `leftpad_k` up to `seqused_k`."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(
        block_table=block_table,
        kv_starts=leftpad_k,
        kv_lengths=seqused_k,
        num_splits=num_splits or None,
        names=USED_KEYS_NAMES,
    )
    k, v = use_keys(q, k, v, options, drops=bool(p_dropout))
    return _forward(q, k, v, out, p_dropout, return_softmax, gen, options)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: None = None,
    rng_state: Tensor | None = None,
) -> Results:
    """(dq, dk, dv, an empty tensor). As ring attention needs, `out` may cover more keys than k."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(_same_dropout(p_dropout, rng_state), deterministic=bool(deterministic))
    return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: None = None,
    rng_state: Tensor | None = None,
) -> Results:
    """`bwd` on packed sequences."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(_same_dropout(p_dropout, rng_state), deterministic=bool(deterministic))
    return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)


def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: int | Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    """(output, log-sum-exp) of `flash_attn_with_kvcache`."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options.update(cached_keys(seqlens_k, cache_batch_idx, leftpad_k, block_table, num_splits))
    tensors = update_cache(q, kcache, vcache, k, v, rotary_cos, rotary_sin, is_rotary_interleaved, options)
    result, lse = attention_of_any_head_size(*tensors, return_lse=True, **options)
    return result if out is None else write_into(out, result, "out"), lse


def cached_keys(lengths: Any, rows: Any, padding: Any, table: Any, num_splits: Any) -> dict[str, Any]:
    return {
        "kv_lengths": lengths,
        "kv_starts": padding,
        "kv_batch_index": rows,
        "block_table": table,
        "num_splits": number(num_splits, "num_splits") or None,
        "names": CACHE_NAMES,
    }


def attend(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: Any, deterministic: Any, probs: bool, options: dict[str, Any]
) -> Any:
    """The results of flash-attn's public functions. It leaves dropout's seed in `options`."""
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


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    target: Tensor | None,
    dropout_p: Any,
    probs: bool,
    generator: object,
    options: dict[str, Any],
) -> Results:
    """The generator's state is the seed and an offset of 0."""
    if generator is not None and dropout_p:
        raise UnsupportedError("ptxwheel draws dropout from torch's default generator: pass None as gen")
    options["return_lse"] = True
    out, lse = attend(q, k, v, dropout_p, False, False, options)
    out = out if target is None else write_into(target, out, "out")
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
