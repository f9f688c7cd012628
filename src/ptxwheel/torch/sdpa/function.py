"""Takes a call of PyTorch's attention to fattn, or back to PyTorch."""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch import mask_tensors
from ptxwheel.torch.attention_ops.arguments import new_seed
from ptxwheel.torch.calls import HALF_TYPES, direct_kernel, require_tensors
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP, attention_of_any_head_size, autocast, number
from ptxwheel.torch.fallback import attend_or_fall_back, pytorch_attention, why_not_kernels_for
from ptxwheel.torch.modes import autocast_type
from ptxwheel.torch.sdpa import additive, shapes

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "dropout": "dropout_p"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function. What the kernels do not cover goes to PyTorch's own, with a `FallbackWarning`.

    Tensors are `[..., heads, length, head size]`, and `is_causal` aligns to the top left.
    `attn_mask` may also come from `prepare_mask`.
    """
    # The usual calls need no preparation, and their host time sets the speed of decoding.
    fattn = direct_kernel(query, key, value)
    if fattn is not None and not dropout_p and (attn_mask is None or _is_ready(attn_mask)):
        try:
            batch, heads, queries, size = query.shape
            kv_batch, kv_heads, keys, _ = key.shape
            fits = batch == kv_batch and (enable_gqa or heads == kv_heads) and not size % HEAD_SIZE_STEP
            if fits and (queries == keys or not is_causal):
                if query.is_contiguous():
                    return fattn(
                        query, key, value, mask=attn_mask, scale=scale, causal=is_causal, layout="bhsd"
                    )
                strides = query.stride()
                if strides[0] >= strides[2] > strides[1] > strides[3] == 1:
                    return fattn(
                        query, key, value, mask=attn_mask, scale=scale, causal=is_causal,
                        layout="bhsd", out_layout="bshd",
                    ).transpose(1, 2)  # fmt: skip
        except (ValueError, ArgumentTypeError):
            pass  # Not four dimensions, or fattn refused before it launched anything.
    return _any_call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def _is_ready(mask: Any) -> bool:
    return type(mask) is PreparedMask or (type(mask) is Tensor and mask.dtype is torch.bool)


def _any_call(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: Any, is_causal: bool, scale: Any, gqa: bool
) -> Tensor:
    require_tensors(query=query, key=key, value=value)
    dropout, scale = number(dropout, "dropout_p"), number(scale, "scale")
    query, key, value = autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise ArgumentTypeError(
            f"query, key and value must have one type, but are {query.dtype}, {key.dtype} and {value.dtype}"
        )
    prepared, diagonal = None, 0 if is_causal else None
    if isinstance(mask, PreparedMask):
        prepared, mask = mask, None
    elif mask_tensors.is_causal_bias(mask):
        mask, diagonal = None, _diagonal_of(mask, query, key, is_causal)
    elif mask is not None:
        require_tensors(attn_mask=mask)

    def on_kernels(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: Tensor | None) -> Tensor:
        options = {"scale": scale, "names": _NAMES}
        if dropout:
            options.update(dropout=dropout, seed=new_seed(q))
        return _on_kernels(q, k, v, mask if prepared is None else prepared, diagonal, options, gqa)

    def on_pytorch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: Tensor | None) -> Tensor:
        dtype = q.dtype
        if prepared is not None:
            mask = mask_tensors.unprepared(prepared).to(torch.promote_types(dtype, prepared.values.dtype))
        widens = _needs_float32(q, mask)
        if widens and mask is not None:
            q, k, v, mask = q.float(), k.float(), v.float(), mask.float()
        causal = diagonal is not None
        if diagonal is not None and (mask is not None or diagonal != 0):
            visible = mask_tensors.lower_triangle(q.shape[-2], k.shape[-2], diagonal, q.device)
            mask, causal = mask_tensors.restricted(mask, visible), False
        out = pytorch_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=gqa)
        return out.to(dtype) if widens else out

    # As an argument, a prepared mask is saved for the backward pass, which then notices if it is refilled.
    arguments = query, key, value, mask, None if prepared is None else prepared.values
    return attend_or_fall_back(on_kernels, on_pytorch, arguments, dropout)


def _needs_float32(q: Tensor, mask: Tensor | None) -> bool:
    """The kernels add a mask of any float type as it is. PyTorch's CUDA kernels take only one of q's type."""
    return (
        mask is not None
        and mask.dtype != q.dtype
        and mask.dtype in (*HALF_TYPES, torch.float32)
        and why_not_kernels_for(q) is None
        and autocast_type(q) is None
    )


def _diagonal_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> int:
    """The last key that the first query sees."""
    if is_causal:
        raise ArgumentError("attn_mask is a CausalBias, so is_causal must be False")
    if mask_tensors.is_top_left(bias):
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ArgumentError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return int(bias.seq_len_kv - bias.seq_len_q)


def _on_kernels(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    diagonal: int | None,
    options: dict[str, Any],
    gqa: bool,
) -> Tensor:
    if not torch.compiler.is_compiling():
        query, key, value = query.resolve_neg(), key.resolve_neg(), value.resolve_neg()
    if shapes.fits_as_given(query, key, value, gqa):
        order = shapes.memory_order(query)
        if order == [0, 2, 1]:
            return _attend(query, key, value, mask, diagonal, options, "bshd").transpose(1, 2)
        out = _attend(query, key, value, mask, diagonal, options, "bhsd")
        if order == [0, 1, 2]:
            return out
        return out.permute(*order, 3).contiguous().permute(*[order.index(axis) for axis in range(3)], 3)

    outer, query, key, value = shapes.broadcast(query, key, value, gqa)
    if len(outer) > 2 and mask is not None and len(mask.shape) > 3:
        if isinstance(mask, PreparedMask):
            mask = mask_tensors.unprepared(mask)
        mask = mask.expand(*outer[:-1], -1, -1, -1).flatten(0, -4)
    out = _attend(query, key, value, mask, diagonal, options, "bhsd")
    return out.view(*outer, *out.shape[2:])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, diagonal: int | None, options: dict[str, Any], out_layout: str
) -> Tensor:
    """On `[batch, heads, length, head size]`. Query i sees keys up to `diagonal` + i, if that is given."""
    queries, keys = q.shape[2], k.shape[2]
    options = {**options, "layout": "bhsd", "out_layout": out_layout}
    if diagonal is not None:
        # fattn aligns to the bottom right, so the diagonal lies this many keys to the right of its own.
        shift = diagonal + queries - keys
        if shift > 0:
            options["window"] = (-1, shift)
        else:
            options["causal"] = True
        if shift < 0:  # no query sees the last keys, so they are cut off on the device
            options["kv_lengths"] = q.new_full(q.shape[:1], diagonal + queries, dtype=torch.int32)
    if not (isinstance(mask, Tensor) and mask.is_floating_point()):
        return attention_of_any_head_size(q, k, v, mask=mask, **options)
    if diagonal is not None:  # whether a row is low depends on the keys that it sees
        mask = mask_tensors.restricted(mask, mask_tensors.lower_triangle(queries, keys, diagonal, q.device))
    return additive.attention_as_pytorch_adds(q, k, v, mask, options)
