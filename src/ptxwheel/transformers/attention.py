"""The function that each attention layer calls."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.fattn.check.dropout import MAX_HEAD_SIZE as MAX_TRAINING_SIZE
from ptxwheel.torch import modes
from ptxwheel.torch.calls import HALF_TYPES, attention, direct_kernel
from ptxwheel.torch.compatibility import HEAD_SIZE_STEP, attention_of_any_head_size, autocast, number
from ptxwheel.torch.fallback import attend_or_fall_back, why_not_kernels, why_not_kernels_for
from ptxwheel.torch.sdpa_masks import HIDDEN, restricted
from ptxwheel.transformers import batching, hooks
from ptxwheel.transformers.by_pytorch import attention_by_pytorch
from ptxwheel.transformers.lazy_mask import LazyMask, intact_pattern, real_mask
from ptxwheel.transformers.masks import prepared_once, window_of
from ptxwheel.transformers.quantised_states import USE_PLAIN_CACHE, QuantisedStates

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
            if fits and (padding is packing is None or prepared is not None):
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
        _require_plain_read(module, key, value, dropout, kwargs)
        return _on_quantised_cache(
            module, query, key, value, attention_mask, position_bias, sinks, options
        ), None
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
    if (packed := _as_packed_batch(attention_mask, q, k, v, position_bias, sinks)) is not None:
        options.update(packed)
    elif attention_mask is not None or kwargs.get("cu_seq_lens_q") is None:
        mask, prepared = _read_mask(module, attention_mask, q, k, options)
    if kwargs.get("cu_seq_lens_q") is not None and (mask is None or options["causal"]):
        _refuse_bias_when_packed(mask if position_bias is None else position_bias)
        options.update(_packing(q, k, options, kwargs))
    if position_bias is not None:
        mask, prepared = _biased(mask, position_bias), None

    def on_kernels(q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, sinks: Tensor | None) -> Tensor:
        if given is not None and position_bias is None:
            given = prepared_once(given, module) if prepared is None else prepared
        return _on_kernels(q, k, v, given, sinks, {**options, "dropout": dropout} if dropout else options)

    def on_pytorch(q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, sinks: Tensor | None) -> Tensor:
        return attention_by_pytorch(q, k, v, given, sinks, dropout, options)

    return attend_or_fall_back(on_kernels, on_pytorch, (q, k, v, mask, sinks), dropout), None


def require_kernels_for_cache(tensors: list[Tensor]) -> None:
    """Only the kernels can read a quantised cache, so no call can fall back. q, k and v come first."""
    if modes.wants_gradient(tensors):
        raise UnsupportedError(
            "no gradient can pass through a QuantisedCache. For inference, call the model under "
            "torch.no_grad(). For training, pass no cache"
        )
    if reason := why_not_kernels(tensors, 0.0):
        raise UnsupportedError(
            f"a QuantisedCache needs ptxwheel's kernels, which cannot run because {reason}"
        )


def _require_plain_read(module: Any, k: Any, v: Any, dropout: float, kwargs: dict[str, Any]) -> None:
    if type(k) is not type(v) or k.options is not v.options:
        raise UnsupportedError(
            f"{type(module).__name__} mixes a QuantisedCache's keys or values with others. {USE_PLAIN_CACHE}"
        )
    if dropout:
        raise UnsupportedError("a QuantisedCache cannot be read with dropout: call model.eval()")
    if kwargs.get("cu_seq_lens_q") is not None:
        raise UnsupportedError("a QuantisedCache cannot hold a packed batch: pad the sequences instead")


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
    q = q.to(k.dtype)
    mask, prepared = _read_mask(module, attention_mask, q, k, options)
    require_kernels_for_cache([q, q, q, *(each for each in (mask, bias, sinks) if each is not None)])
    if bias is not None:
        prepared = _biased(mask, bias)
    elif mask is not None and prepared is None:
        prepared = prepared_once(mask, module)
    options = {**options, **k.options, "mask": prepared}
    return _with_sinks(attention, q.transpose(1, 2), k.stored, v.stored, sinks, options)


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
    # Rotary embedding and norms in fp32 can leave q and k wider than the model.
    dtype = v.dtype if v.dtype in HALF_TYPES else torch.promote_types(q.dtype, v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _as_packed_batch(
    mask: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None
) -> dict[str, Any] | None:
    """fattn's options in place of a mask that only separates packed sequences, if the call can do without."""
    pattern = intact_pattern(mask) if isinstance(mask, LazyMask) else None
    if (
        pattern is None
        or pattern.packing is None
        or bias is not None
        or (sinks is not None and sinks.dim() > 1)
    ):
        return None
    numbers, starts, longest = pattern.packing.to(q.device)
    if (
        not numbers.shape == (q.shape[0], q.shape[2]) == (k.shape[0], k.shape[2])
        or pattern.queries != q.shape[2]
    ):
        return None
    # PyTorch would attend over the whole flattened batch, which costs more than the mask.
    if why_not_kernels_for(q) or max(q.shape[3], v.shape[3]) > MAX_TRAINING_SIZE:
        return None
    return {
        "causal": True, "window": pattern.window, "cu_seqlens_q": starts, "cu_seqlens_k": starts,
        "max_seqlen_q": longest, "max_seqlen_k": longest,
    }  # fmt: skip


def _read_mask(
    module: Any, mask: Any, q: Tensor, k: Tensor, options: dict[str, Any]
) -> tuple[Tensor | None, Any]:
    """Put a mask's pattern into `options`. Returns the tensor that remains, and any prepared form."""
    if mask is None:
        # transformers' own bidirectional layers mean no window when they pass no mask, as in DiffusionGemma.
        if not options["causal"] and type(module).__module__.startswith("transformers."):
            options["window"] = None
        return None, None
    if not isinstance(mask, Tensor) or mask.dim() == 2:
        kind = "2-D mask" if isinstance(mask, Tensor) else type(mask).__name__
        raise UnsupportedError(
            f"{type(module).__name__} passes a {kind}, whose meaning is the model's own: "
            f'use attn_implementation="sdpa" or "eager"'
        )
    if isinstance(mask, LazyMask):
        pattern = intact_pattern(mask)
        if pattern is not None and pattern.hides_nothing():  # whatever its shape: eager attention gets None
            options.update(causal=False, window=None)
            return None, None
        if pattern is not None and pattern.packing is None and pattern.fits(q.shape[2], k.shape[2]):
            pattern = pattern.to(k.device)
            options.update(causal=pattern.causal, window=pattern.window, kv_lengths=pattern.kv_lengths)
            return pattern.padding, pattern.prepared_padding
        mask = real_mask(mask)
    options.update(causal=False, window=None)
    if mask.dim() and mask.shape[-1] > k.shape[2]:  # eager attention in transformers 4 cuts it too
        mask = mask[..., : k.shape[2]]
    if mask.dtype not in (torch.bool, torch.float32, k.dtype, *HALF_TYPES):
        mask = mask.float()  # eager attention adds a mask of any type
    return mask.to(k.device), None


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return restricted(bias, mask)
    # Added to fp16's lowest value, a positive bias would make a hidden key visible again.
    return restricted(bias + mask, mask > HIDDEN)


def _packing(q: Tensor, k: Tensor, options: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """fattn's options for the sequences of a packed batch."""
    if options.get("kv_lengths") is not None:
        raise UnsupportedError("cu_seq_lens_q cannot be combined with a static cache: use a dynamic one")
    packing = {}
    for side, tensor in (("q", q), ("k", k)):
        starts, longest = kwargs.get(f"cu_seq_lens_{side}"), kwargs.get(f"max_length_{side}")
        if starts is None:
            raise ArgumentError("a packed batch needs both cu_seq_lens_q and cu_seq_lens_k")
        packing[f"cu_seqlens_{side}"] = starts.to(q.device, torch.int32)
        # Any bound will do, and reading a tensor would wait for the GPU.
        is_known = longest is not None and not isinstance(longest, Tensor)
        packing[f"max_seqlen_{side}"] = longest if is_known else tensor.shape[0] * tensor.shape[2]
    return packing


def _on_kernels(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if options.get("cu_seqlens_q") is not None:
        packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
        out = attention_of_any_head_size(*packed, sinks=sinks, **options)
        return out.unflatten(0, (q.shape[0], q.shape[2]))
    options = {**options, "mask": mask, "layout": "bhsd", "out_layout": "bshd"}
    return _with_sinks(attention_of_any_head_size, q, k, v, sinks, options)


def _with_sinks(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, options: dict[str, Any]
) -> Tensor:
    if sinks is None or sinks.dim() == 1:
        return attend(q, k, v, sinks=sinks, **options)
    # Sinks of [batch, heads, queries, count] differ by token. They take their share of each row afterwards.
    out, lse = attend(q, k, v, return_lse=True, **options)
    share = torch.sigmoid(lse - sinks.float().logsumexp(-1)).nan_to_num()
    return (out * share.transpose(1, 2)[..., None]).to(out.dtype)
