"""fattn's calls as custom operators, `torch.ops.ptxwheel.*`, which compilers see as opaque nodes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.fattn import FlashAttention, prepared_layout
from ptxwheel.fattn.check.formats import BLOCK_VALUES, check_kv_format
from ptxwheel.torch.attention_ops import gradients
from ptxwheel.torch.attention_ops.arguments import Arguments, spelling_out_arguments
from ptxwheel.torch.attention_ops.callers_names import renaming
from ptxwheel.torch.custom_ops.operator import custom_op
from ptxwheel.torch.loaded_kernels import loaded_kernels

_fattn_op = functools.partial(custom_op, kernel="fattn", package="ptxwheel")
_loaded = loaded_kernels("fattn", "ptxwheel")
_kernels = _loaded.on_gpus
kernel_for = _loaded.for_tensor


def kernel(device: object = None) -> FlashAttention:
    """The fattn kernel that the adapters use on a device, by default the current one. It can be warmed."""
    loaded: FlashAttention = _loaded.on(device)
    return loaded


@spelling_out_arguments
def _attention(fattn: FlashAttention, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    """The log-sum-exp is empty unless it is asked for."""
    given = Arguments(*arguments, **options)
    with renaming(given.names):
        result: Any = fattn(**given.for_fattn())
    return tuple(result) if given.return_lse else (result, given.q.new_empty(0, dtype=torch.float32))


def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = Arguments(*arguments)
    q, v_size = given.q, given.v.shape[-1]
    _, v_format = check_kv_format((given.k_format, given.v_format))
    if v_format.has_block_scales:
        v_size = v_size // v_format.block_bytes * BLOCK_VALUES
    *batch, queries, heads, _size = (q if given.layout == "bshd" else q.transpose(1, 2)).shape
    middle = (queries, heads) if (given.out_layout or given.layout) == "bshd" else (heads, queries)
    lse_shape = (*batch, heads, queries) if given.return_lse else (0,)
    return q.new_empty(*batch, *middle, v_size), q.new_empty(lse_shape, dtype=torch.float32)


@spelling_out_arguments
def _attention_backward(
    fattn: FlashAttention,
    d_out: Tensor,
    d_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *arguments: Any,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the sinks. The last is empty if there are no sinks."""
    given = Arguments(*arguments, **options)
    with renaming(given.names):
        dq, dk, dv, *d_sinks = fattn.backward(
            d_out,
            out=out,
            lse=lse,
            d_lse=d_lse,
            deterministic=given.deterministic or torch.are_deterministic_algorithms_enabled(),
            return_d_sinks=given.sinks is not None,
            **given.for_fattn(),
        )
    return dq, dk, dv, lse.new_empty(0) if given.sinks is None else d_sinks[0].to(given.sinks.dtype)


def _fake_attention_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    given = Arguments(*arguments)
    d_sinks = lse.new_empty(0) if given.sinks is None else given.sinks.new_empty(given.sinks.shape)
    return *(each.new_empty(each.shape) for each in (given.q, given.k, given.v)), d_sinks


def _merge(
    fattn: FlashAttention, outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str = "bshd"
) -> tuple[Tensor, Tensor]:
    return fattn.merge(outs, lses, layout=layout)


def _fake_merge(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


def _prepare_mask(fattn: FlashAttention, mask: Tensor) -> tuple[Tensor, Tensor]:
    prepared = fattn.prepare_mask(mask)
    return prepared.values, prepared.classes


def _fake_prepare_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    values, classes = prepared_layout(tuple(mask.shape))
    dtype = torch.float16 if mask.dtype == torch.bool else mask.dtype
    return mask.new_empty(values, dtype=dtype), mask.new_empty(classes, dtype=torch.uint8)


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
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    names: str | None = None,
) -> tuple[Tensor, Tensor]:
    """An operator may not return its input, so the first result is empty unless q is rotated."""
    with renaming(names):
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
            kv_format=(k_format, v_format),
            k_scale=k_scale,
            v_scale=v_scale,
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
merge = _fattn_op("ptxwheel::merge", fake=_fake_merge)(_merge)
attention_backward = _fattn_op("ptxwheel::attention_backward", fake=_fake_attention_backward)(
    _attention_backward
)

attention.operator.register_autograd(gradients.attention_gradients, setup_context=gradients.save_attention)
attention_backward.operator.register_autograd(gradients.refuse_second_derivatives)
merge.register_backward(gradients.merge_gradients)
