"""The function that each attention layer calls."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch.compatibility import attention_of_any_head_size, autocast, refuse_dropout
from ptxwheel.transformers.masks import CausalMask, prepared_once

# Arguments that change the result in ways that fattn cannot.
_UNSUPPORTED = ("block_indices", "block_table", "head_mask", "sinks")


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`: `[batch, heads, length, size]` in, `[batch, length, ...]` out.

    As in eager attention, a mask says all about causality and windows. Only without one do the flags count.
    """
    _refuse_unsupported(dropout, kwargs)
    q, k, v = _in_half_precision(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    if q.shape[0] != k.shape[0]:  # learned queries, shared by the batch
        q, k, v = [x.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for x in (q, k, v)]

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux}
    if isinstance(attention_mask, CausalMask):
        options.update(_from_causal_mask(attention_mask, k, position_bias))
    elif attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options.update(causal=bool(causal), window=_window(sliding_window), mask=position_bias)
    elif attention_mask.dim() == 2:
        raise UnsupportedError(
            f"{type(module).__name__} passes a 2-D mask, whose meaning is the model's own: "
            f'use attn_implementation="sdpa" or "eager"'
        )
    elif position_bias is None:
        options["mask"] = prepared_once(attention_mask, module)
    else:
        options["mask"] = _biased(attention_mask, position_bias)

    if kwargs.get("cu_seq_lens_q") is not None and options["mask"] is None:
        return _attend_packed(q, k, v, options, kwargs), None
    if kwargs.get("cu_seq_lens_q") is not None and not isinstance(attention_mask, Tensor):
        raise UnsupportedError("cu_seq_lens_q cannot be combined with padding or a position bias")
    return attention_of_any_head_size(q, k, v, **options), None


def _refuse_unsupported(dropout: float, kwargs: dict[str, Any]) -> None:
    refuse_dropout(dropout, "dropout")
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise UnsupportedError(f'ptxwheel has no `{name}`: use attn_implementation="eager"')
    if kwargs.get("output_attentions"):
        warnings.warn('ptxwheel forms no attention weights: use attn_implementation="eager"', stacklevel=3)


def _in_half_precision(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = autocast(q, k, v)
    if v.dtype not in (torch.float16, torch.bfloat16):
        raise ArgumentTypeError(
            f"ptxwheel's attention takes float16 or bfloat16, not {v.dtype}: "
            f"load the model with dtype=torch.bfloat16, or run it under torch.autocast"
        )
    # Rotary embedding and norms in fp32 can leave q and k wider than the model.
    return (q, k, v) if q.dtype == k.dtype == v.dtype else (q.to(v.dtype), k.to(v.dtype), v)


def _from_causal_mask(mask: CausalMask, k: Tensor, position_bias: Tensor | None) -> dict[str, Any]:
    if mask.shape[-1] != k.shape[1]:
        raise ArgumentError(f"the attention mask is for {mask.shape[-1]} keys, but there are {k.shape[1]}")
    # A model that is spread over several GPUs makes its mask on the first.
    lengths = None if mask.kv_lengths is None else mask.kv_lengths.to(k.device)
    padding: Any = mask.prepared_padding
    if position_bias is not None:
        padding = _biased(mask.padding, position_bias)
    elif mask.padding is not None and padding.values.device != k.device:
        padding = mask.padding.to(k.device)
    return {"causal": True, "window": _window(mask.window), "kv_lengths": lengths, "mask": padding}


def _window(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    """A size counts the query's own position."""
    return size if size is None or isinstance(size, tuple) else (size - 1, size - 1)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    # Added to fp16's lowest value, a positive bias would make a hidden key visible again.
    visible = mask if mask.dtype == torch.bool else mask > torch.finfo(torch.float16).min
    return torch.where(visible, bias if mask.dtype == torch.bool else bias + mask, -torch.inf)


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], kwargs: dict[str, Any]
) -> Tensor:
    if options.get("kv_lengths") is not None:
        raise UnsupportedError("cu_seq_lens_q cannot be combined with a static cache")
    for side, tensor in (("q", q), ("k", k)):
        starts, longest = kwargs.get(f"cu_seq_lens_{side}"), kwargs.get(f"max_length_{side}")
        if starts is None:
            raise ArgumentError("a packed batch needs both cu_seq_lens_q and cu_seq_lens_k")
        options[f"cu_seqlens_{side}"] = starts.to(q.device, torch.int32)
        # Any bound will do, and reading a tensor would wait for the GPU.
        is_known = longest is not None and not isinstance(longest, Tensor)
        options[f"max_seqlen_{side}"] = longest if is_known else tensor.shape[0] * tensor.shape[1]
    out = attention_of_any_head_size(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
    return out.unflatten(0, q.shape[:2])
