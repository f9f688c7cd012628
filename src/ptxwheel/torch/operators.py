"""fattn's three calls as custom operators, `torch.ops.ptxwheel.*`, which compilers see as opaque nodes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.arrays.libraries import host_array_error
from ptxwheel.devices.default import cpu_is_default
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn import FlashAttention, PreparedMask, prepared_layout
from ptxwheel.loader.kernel import load_kernel

_kernels: dict[int, FlashAttention] = {}  # by `Tensor.get_device()`


def kernel(device: object = None) -> FlashAttention:
    """The fattn kernel that the adapters use on a GPU, by default the current one. It can be warmed."""
    loaded: FlashAttention = load_kernel("fattn", package="ptxwheel", device=device)
    return _kernels.setdefault(loaded.properties.index, loaded)


def kernel_for(tensor: Tensor, name: str) -> FlashAttention:
    try:
        return _kernels[tensor.get_device()]
    except KeyError:
        if not tensor.is_cuda:
            if tensor.is_cpu and cpu_is_default():
                return kernel()
            raise host_array_error(name, "host" if tensor.is_cpu else str(tensor.device)) from None
    return kernel(tensor.device)


def _attention(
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
) -> tuple[Tensor, Tensor]:
    """With `mask_classes` and `mask_shape`, `mask` is a prepared mask's values."""
    result: Any = kernel_for(q, "q")(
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
    )
    return tuple(result) if return_lse else (result, q.new_empty(0, dtype=torch.float32))


def _fake_attention(
    q: Tensor, k: Tensor, v: Tensor, *_: object, return_lse: bool = False, **__: object
) -> tuple[Tensor, Tensor]:
    *batch, queries, heads, _size = q.shape
    lse_shape = (*batch, heads, queries) if return_lse else (0,)
    return q.new_empty(*batch, queries, heads, v.shape[-1]), q.new_empty(lse_shape, dtype=torch.float32)


def _prepare_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    prepared = kernel_for(mask, "mask").prepare_mask(mask)
    return prepared.values, prepared.classes


def _fake_prepare_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    values, classes = prepared_layout(tuple(mask.shape))
    return mask.new_empty(values, dtype=torch.float16), mask.new_empty(classes, dtype=torch.uint8)


def _append(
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
    rotated, lengths = kernel_for(k_cache, "k_cache").append(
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


def _no_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An operator, so that a compiler can trace the backward pass and only running it fails."""
    raise UnsupportedError(
        "ptxwheel's attention has no backward pass: train with PyTorch's own attention or flash-attn, "
        "or call this under torch.no_grad() if no gradient should flow through it"
    )


def _note_inputs(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: object, output: object) -> None:
    ctx.layouts = [(x.shape, x.dtype) if x is not None and x.requires_grad else None for x in inputs]


def _refuse_gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    layouts = ctx.layouts[: len(ctx.needs_input_grad)]  # trailing defaults are not passed on
    return tuple(layout and no_backward(gradient, *layout) for layout in layouts)


attention = torch.library.custom_op("ptxwheel::attention", _attention, mutates_args=())
attention.register_fake(_fake_attention)
attention.register_autograd(_refuse_gradients, setup_context=_note_inputs)

prepare_mask = torch.library.custom_op("ptxwheel::prepare_mask", _prepare_mask, mutates_args=())
prepare_mask.register_fake(_fake_prepare_mask)

append = torch.library.custom_op("ptxwheel::append", _append, mutates_args=("k_cache", "v_cache"))
append.register_fake(_fake_append)

no_backward = torch.library.custom_op("ptxwheel::no_backward", _no_backward, mutates_args=())
no_backward.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))
