"""The function that each attention layer calls."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch.calls import HALF_TYPES, attention, direct_kernel
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP, attention_of_any_head_size, autocast, number
from ptxwheel.torch.fallback import attend_or_fall_back
from ptxwheel.transformers import batching, hooks
from ptxwheel.transformers.by_pytorch import attention_by_pytorch
from ptxwheel.transformers.cache_states import (
    QuantisedStates,
    format_options,
    require_kernels_for_cache,
    require_plain_read,
)
from ptxwheel.transformers.lazy_mask import LazyMask, intact_pattern
from ptxwheel.transformers.mask_options import (
    as_packed_batch,
    biased,
    for_kernels,
    packing_options,
    read_mask,
)
from ptxwheel.transformers.mask_patterns import window_of

# Arguments that change the result in ways that fattn cannot.
_UNSUPPORTED = ("block_indices", "head_mask")
# Any of these, if it has a value, takes a call off the short path.
_RARE = frozenset((*_UNSUPPORTED, "block_table", "cu_seq_lens_q", "output_attentions", "sinks"))


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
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
    # The usual call needs no preparation, and its host time sets the speed of generation.
    fattn = direct_kernel(query, key, value)
    if fattn is not None and type(attention_mask) is LazyMask and not dropout and position_bias is None:
        pattern = intact_pattern(attention_mask)
        if pattern is not None and (_RARE.isdisjoint(kwargs) or not _has_rare_value(kwargs)):
            queries, keys, causal, window, lengths, padding, prepared, packing = pattern
            _, _, given_queries, size = query.shape
            fits = given_queries == queries and key.shape[2] == keys and not size % HEAD_SIZE_STEP
            learns_sinks = s_aux is not None and torch.is_grad_enabled() and s_aux.requires_grad
            if fits and not learns_sinks and (padding is packing is None or prepared is not None):
                try:
                    return fattn(
                        query, key, value, scale=scaling, causal=causal, window=window, mask=prepared,
                        softcap=softcap, sinks=s_aux, kv_lengths=lengths, layout="bhsd", out_layout="bshd",
                    ), None  # fmt: skip
                except (ArgumentError, ArgumentTypeError, UnsupportedError):
                    pass  # fattn refused before it launched anything

    _refuse_unsupported(module, kwargs)
    options: dict[str, Any] = {
        "scale": number(scaling, "scaling"),
        "softcap": number(softcap, "softcap") or None,
        "causal": _is_causal(module, is_causal),
        "window": window_of(sliding_window),
    }
    dropout = number(dropout, "dropout")
    sinks = s_aux if s_aux is not None else kwargs.get("sinks")
    if type(key) is QuantisedStates or type(value) is QuantisedStates:
        require_plain_read(module, key, value, dropout, kwargs)
        out = _on_quantised_cache(module, query, key, value, attention_mask, position_bias, sinks, options)
        return out, None
    q, k, v = of_one_type(query, key, value)
    if batching.is_batch_step(kwargs):
        _refuse_bias_when_packed(position_bias)
        out, k, v = batching.step(module, q, k, v, sinks, options, kwargs)
        if out is not None:
            return out, None
        attention_mask = None
    if q.shape[0] != k.shape[0]:  # learned queries, shared by the batch
        q, k, v = [x.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for x in (q, k, v)]

    mask, prepared = None, None
    if (packed := as_packed_batch(attention_mask, q, k, v, position_bias, sinks, dropout)) is not None:
        options.update(packed)
    elif attention_mask is not None or kwargs.get("cu_seq_lens_q") is None:
        mask, prepared = read_mask(module, attention_mask, q, k, options)
    if kwargs.get("cu_seq_lens_q") is not None and (mask is None or options["causal"]):
        _refuse_bias_when_packed(mask if position_bias is None else position_bias)
        options.update(packing_options(q, k, options, kwargs))
    if position_bias is not None:
        mask, prepared = biased(mask, position_bias), None

    def on_kernels(q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, sinks: Tensor | None) -> Tensor:
        if prepared is not None:
            given = prepared
        elif given is not None:
            given = for_kernels(
                given, module, has_bias=position_bias is not None, has_sinks=sinks is not None
            )
        return _on_kernels(q, k, v, given, sinks, {**options, "dropout": dropout} if dropout else options)

    def on_pytorch(q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, sinks: Tensor | None) -> Tensor:
        return attention_by_pytorch(q, k, v, given, sinks, dropout, options)

    return attend_or_fall_back(on_kernels, on_pytorch, (q, k, v, mask, sinks), dropout), None


def _has_rare_value(kwargs: dict[str, Any]) -> bool:
    return any(kwargs[name] is not None and kwargs[name] is not False for name in _RARE.intersection(kwargs))


def _refuse_unsupported(module: Any, kwargs: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise UnsupportedError(
                f"ptxwheel has no `{name}`, which {type(module).__name__} passes: "
                'use attn_implementation="eager"'
            )
    if kwargs.get("output_attentions"):
        warnings.warn('ptxwheel forms no attention weights: use attn_implementation="eager"', stacklevel=3)


def _refuse_bias_when_packed(bias: Tensor | None) -> None:
    if bias is not None:
        raise UnsupportedError(
            "cu_seq_lens_q cannot be combined with padding or a position bias: "
            'use attn_implementation="eager"'
        )


def _is_causal(module: Any, flag: bool | None) -> bool:
    """Whether a layer that gets no mask is causal. Only one that says so, and can be believed, is."""
    if flag is not None:
        return bool(flag)
    if type(module).__module__ in hooks.eager_only_modules:
        return False
    config = getattr(module, "config", None)
    return bool(getattr(module, "is_causal", False) and getattr(config, "is_causal", True))


def of_one_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = autocast(q, k, v)
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    if v.dtype in HALF_TYPES:
        return _in_models_type(q, v.dtype), _in_models_type(k, v.dtype), v
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _in_models_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rotary embedding and norms in fp32 can leave q and k wider than the model."""
    if x.dtype != dtype and x.dtype in HALF_TYPES:
        raise ArgumentTypeError(
            f"the queries or keys are {x.dtype} and the values {dtype}, and neither type holds the other: "
            "give the model and its cache one type"
        )
    return x.to(dtype)


def _on_kernels(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if options.get("cu_seqlens_q") is not None:
        packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        out = attention_of_any_head_size(*packed, sinks=sinks, **options)
        return out.unflatten(0, (q.shape[0], q.shape[2]))
    options = {**options, "mask": mask, "layout": "bhsd", "out_layout": "bshd"}
    return _with_sinks(attention_of_any_head_size, q, k, v, sinks, options)


def _on_quantised_cache(
    module: Any,
    q: Tensor,
    k: QuantisedStates,
    v: QuantisedStates,
    attention_mask: Any,
    bias: Tensor | None,
    sinks: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    q = _in_models_type(autocast(q, q, q)[0], k.dtype)
    mask, prepared = read_mask(module, attention_mask, q, k, options)
    require_kernels_for_cache([q, q, q, *(each for each in (mask, bias, sinks) if each is not None)])
    if bias is not None:
        mask, prepared = biased(mask, bias), None
    if mask is not None and prepared is None:
        prepared = for_kernels(mask, module, has_bias=bias is not None, has_sinks=sinks is not None)

    keys, k_format, transform = k.stored, k.format_name, k.transform
    if transform is not None and transform.centre is not None and options["softcap"]:
        # The config did not tell the cache of this softcap, which needs the scores that centring changes.
        keys, k_format = transform.decode(keys, k.dtype), None
    elif transform is not None:
        if transform.centre is not None and sinks is not None:
            sinks = _lowered_sinks(sinks, q, transform.centre, options["scale"])
        q = transform.queries(q)
    options = {**options, **(k.options or {}), **format_options((k_format, v.format_name)), "mask": prepared}
    out = _with_sinks(attention, q.transpose(1, 2), keys, v.stored, sinks, options)
    if v.transform is None:
        return out
    return v.transform.restored(out.transpose(1, 2)).transpose(1, 2).to(out.dtype).contiguous()


def _lowered_sinks(sinks: Tensor, q: Tensor, centre: Tensor, scale: float | None) -> Tensor:
    """Taking a centre from every key lowers all of a query's scores alike. Its sinks must follow."""
    products = torch.unflatten(q, 1, (centre.shape[1], -1)) * centre[:, :, None]
    drop = products.sum(-1, keepdim=True).flatten(1, 2) * (q.shape[3] ** -0.5 if scale is None else scale)
    return (sinks[:, None, None] if sinks.dim() == 1 else sinks) - drop


def _with_sinks(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if sinks is None or sinks.dim() == 1:
        return attend(q, k, v, sinks=sinks, **options)
    # Sinks of [batch, heads, queries, count] differ by token. They take their share of each row afterwards.
    out, lse = attend(q, k, v, return_lse=True, **options)
    share = torch.sigmoid(lse - sinks.float().logsumexp(-1)).nan_to_num()
    return (out * share.transpose(1, 2)[..., None]).to(out.dtype)
