"""FlashAttention-3's functions, with its arguments, defaults, shapes and meaning.

The arguments that only steer FlashAttention-3's speed are ignored: `pack_gqa`, `sm_margin` and
`scheduler_metadata`. `sinks`, which is `[heads]`, comes from SGLang's build.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError
from ptxwheel.flash_attn.aliases import FLASH_ATTN_3_VERSION as __version__  # noqa: F401
from ptxwheel.flash_attn.arguments import (
    CACHE_NAMES,
    NAMES,
    USED_KEYS_NAMES,
    scoring,
    sequences,
    unpack,
    write_gradients,
    write_into,
)
from ptxwheel.flash_attn.kv_cache import update_cache
from ptxwheel.flash_attn.later_versions import attend, scales
from ptxwheel.flash_attn.later_versions import combine as flash_attn_combine
from ptxwheel.flash_attn.pieces import cut_into_pieces
from ptxwheel.torch.calls import require_tensors

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_CACHE_NAMES = {**CACHE_NAMES, "block_table": "page_table"}
_FORWARD_NAMES = {**USED_KEYS_NAMES, "block_table": "page_table", "kv_batch_index": "kv_batch_idx"}
_BACKWARD_NAMES = {**NAMES, "kv_lengths": "sequed_k"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Attention on `[batch, length, heads, head size]`. `return_attn_probs` adds the log-sum-exp."""
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(scales(k, v, qv, q_descale, k_descale, v_descale))
    options.update(sinks=sinks, deterministic=bool(deterministic))
    return attend(
        q, k, v, options, qv=qv, q_descale=q_descale, chunk=attention_chunk, splits=num_splits,
        return_lse=return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, length, 3, heads, size]`, or `[batch, length, heads, size]` with `num_heads_q`."""
    require_tensors(qkv=qkv)
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1:
            raise ArgumentError(f"qkv has {qkv.shape[2]} heads, which is not {num_heads_q} + 2 x kv heads")
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], dim=2)
    else:
        q, k, v = unpack(qkv, "qkv", "batch, length")
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Attention on sequences packed as `[total, heads, head size]`."""
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), kv_lengths=seqused_k)
    options.update(scales(k, v, qv, q_descale, k_descale, v_descale))
    options.update(sinks=sinks, deterministic=bool(deterministic), names=USED_KEYS_NAMES)
    return attend(
        q, k, v, options, qv=qv, q_descale=q_descale, used_queries=seqused_q, chunk=attention_chunk,
        splits=num_splits, return_lse=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> Any:
    """Write `k` and `v`, rotated, into the caches at `cache_seqlens`, then attend to the caches."""
    options = scoring(softmax_scale, causal, window_size, softcap)
    options.update(sequences(cu_seqlens_q, None, max_seqlen_q, None), names=_CACHE_NAMES)
    options.update(
        kv_lengths=cache_seqlens,
        kv_starts=cache_leftpad,
        kv_batch_index=cache_batch_idx,
        block_table=page_table,
    )
    options.update(scales(k_cache, v_cache, qv, q_descale, k_descale, v_descale), sinks=sinks)
    q, k, v = update_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, options,
        starts_new=cu_seqlens_k_new, rotary_lengths=rotary_seqlens, has_chunks=bool(attention_chunk),
    )  # fmt: skip
    result = attend(
        q, k, v, options, qv=qv, q_descale=q_descale, chunk=attention_chunk, splits=num_splits,
        return_lse=return_softmax_lse,
    )  # fmt: skip
    return (*result, result[1].new_empty(0), result[1].new_empty(0)) if return_softmax_lse else result


def get_scheduler_metadata(*arguments: Any, **options: Any) -> Tensor:
    """An empty tensor: the kernels divide their work without any."""
    return torch.empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: int | Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every form in one. Returns the output, the log-sum-exp, and two empty tensors for the splits' parts."""
    if softmax_scale is None and qv is not None:  # unlike the public functions, this one does not count qv
        softmax_scale = q.shape[-1] ** -0.5
    options = scoring(softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), names=_FORWARD_NAMES)
    options.update(
        kv_lengths=seqused_k, kv_starts=leftpad_k, kv_batch_index=kv_batch_idx, block_table=page_table
    )
    options.update(scales(k, v, qv, q_descale, k_descale, v_descale))
    if cu_seqlens_k is None:
        q, k, v = update_cache(
            q, k, v, k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, options, ("k_new", "v_new"),
            starts_new=cu_seqlens_k_new, rotary_lengths=seqlens_rotary, has_chunks=bool(attention_chunk),
        )  # fmt: skip
    elif k_new is not None or v_new is not None or rotary_cos is not None:
        raise ArgumentError("new keys go into a cache with a row or pages for each sequence, not packed keys")
    out, lse = attend(
        q, k, v, options, qv=qv, q_descale=q_descale, used_queries=seqused_q, chunk=attention_chunk,
        splits=num_splits, return_lse=True,
    )  # fmt: skip
    return out if out_ is None else write_into(out_, out, "out_"), lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # FlashAttention-3's spelling
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv, given the results of `_flash_attn_forward`."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    options.update(sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))
    options.update(kv_lengths=sequed_k, deterministic=bool(deterministic), names=_BACKWARD_NAMES)
    if sequed_q is None:
        return write_gradients((dq, dk, dv), dout, (q, k, v, out, softmax_lse), options)[3]
    require_tensors(dout=dout, q=q, k=k, v=v, out=out, softmax_lse=softmax_lse)
    pieces = cut_into_pieces(q, k, v, sequed_q, 0, True, options)
    if cu_seqlens_q is None:
        dout, out, softmax_lse = dout.flatten(0, 1), out.flatten(0, 1), softmax_lse.transpose(0, 1).flatten(1)
    *found, empty = write_gradients((None,) * 3, dout, (*pieces, out, softmax_lse), options)
    for name, target, tensor, gradient in zip("qkv", (dq, dk, dv), (q, k, v), found, strict=True):
        if target is not None:
            write_into(target.detach(), gradient.view(tensor.shape), f"d{name}")
    return empty
