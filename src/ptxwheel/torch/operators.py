"""fattn's three calls as custom operators, `torch.ops.ptxwheel.*`, which compilers see as opaque nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.fattn import FlashAttention, PreparedMask, prepared_layout
from ptxwheel.torch.custom_operator import custom_op
from ptxwheel.torch.loaded_kernels import loaded_kernels

_fattn_op = functools.partial(custom_op, kernel="fattn", package="ptxwheel")
_loaded = loaded_kernels("fattn", "ptxwheel")
_kernels = _loaded.on_gpus
kernel_for = _loaded.for_tensor


def kernel(device: object = None) -> FlashAttention:
    """The fattn kernel that the adapters use on a device, by default the current one. It can be warmed."""
    loaded: FlashAttention = _loaded.on(device)
    return loaded


def _attention(
    fattn: FlashAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    mask_classes: Tensor | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_batch_index: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    *,
    mask_shape: Sequence[int] | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    layout: str = "bshd",
    out_layout: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With `mask_classes` and `mask_shape`, `mask` is a prepared mask's values."""
    result: Any = fattn(
        q,
        k,
        v,
        mask=mask if mask_shape is None else PreparedMask(mask, mask_classes, tuple(mask_shape)),
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        kv_batch_index=kv_batch_index,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        scale=scale,
        causal=causal,
        window=None if window is None else tuple(window),
        softcap=softcap,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        num_splits=num_splits,
        return_lse=return_lse,
        layout=layout,
        out_layout=out_layout,
    )
    return tuple(result) if return_lse else (result, q.new_empty(0, dtype=torch.float32))


def _fake_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *_: object,
    return_lse: bool,
    layout: str,
    out_layout: str | None,
    **__: object,
) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _size = (q if layout == "bshd" else q.transpose(1, 2)).shape
    middle = (queries, heads) if (out_layout or layout) == "bshd" else (heads, queries)
    lse_shape = (*batch, heads, queries) if return_lse else (0,)
    return q.new_empty(*batch, *middle, v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


def _prepare_mask(fattn: FlashAttention, mask: Tensor) -> tuple[Tensor, Tensor]:
    prepared = fattn.prepare_mask(mask)
    return prepared.values, prepared.classes


def _fake_prepare_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    values, classes = prepared_layout(tuple(mask.shape))
    return mask.new_empty(values, dtype=torch.float16), mask.new_empty(classes, dtype=torch.uint8)


def _append(
    fattn: FlashAttention,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_batch_index: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotate_q_in_sequence: bool = True,
) -> tuple[Tensor, Tensor]:
    """An operator may not return its input, so the first result is empty unless q is rotated."""
    rotated, lengths = fattn.append(
        k_cache,
        v_cache,
        k,
        v,
        kv_lengths,
        q=q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        block_table=block_table,
        kv_batch_index=kv_batch_index,
        rotary_interleaved=rotary_interleaved,
        rotate_q_in_sequence=rotate_q_in_sequence,
    )
    return k.new_empty(0) if q is None or rotary_cos is None else rotated, lengths


def _fake_append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lengths: Tensor,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    *_: object,
) -> tuple[Tensor, Tensor]:
    return k.new_empty(0 if q is None or rotary_cos is None else q.shape), kv_lengths.new_empty(k.shape[0])


attention = _fattn_op("ptxwheel::attention", fake=_fake_attention)(_attention)
prepare_mask = _fattn_op("ptxwheel::prepare_mask", fake=_fake_prepare_mask)(_prepare_mask)
append = _fattn_op("ptxwheel::append", fake=_fake_append, mutates=("k_cache", "v_cache"))(_append)
