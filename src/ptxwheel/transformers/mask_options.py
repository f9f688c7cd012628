"""Turns the mask or the packing that a layer is given into fattn's options."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ptxwheel.errors import ArgumentError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.fattn.check.options import MAX_BACKWARD_SIZE, MAX_DROPOUT_SIZE
from ptxwheel.torch.calls import HALF_TYPES, prepare_mask
from ptxwheel.torch.fallback import why_not_kernels_for
from ptxwheel.torch.mask_tensors import HIDDEN, collapsed, restricted
from ptxwheel.transformers.lazy_mask import LazyMask, intact_pattern, real_mask
from ptxwheel.transformers.mask_patterns import may_read

_FAR_FROM_ZERO = 2.0**10


def read_mask(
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


def as_packed_batch(
    mask: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    dropout: float | None,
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
    largest = MAX_DROPOUT_SIZE if dropout else MAX_BACKWARD_SIZE
    if why_not_kernels_for(q) or max(q.shape[3], v.shape[3]) > largest:
        return None
    return {
        "causal": True, "window": pattern.window, "cu_seqlens_q": starts, "cu_seqlens_k": starts,
        "max_seqlen_q": longest, "max_seqlen_k": longest,
    }  # fmt: skip


def packing_options(q: Tensor, k: Tensor, options: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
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


def biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    """A position bias and a mask as one additive mask."""
    bias = bias if bias.dtype in HALF_TYPES else bias.float()
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return restricted(bias, mask)
    # Added to fp16's lowest value, a positive bias would make a hidden key visible again.
    return restricted(bias.float() + mask, mask > _lowest(mask))


def for_kernels(mask: Tensor, layer: object, *, has_bias: bool, has_sinks: bool) -> PreparedMask | Tensor:
    """A mask that means to the kernels what `mask` means to eager attention."""
    if has_bias:  # it is the layer's own, and its highest value may be at a key that causality hides
        return mask if has_sinks else _levelled(mask, may_lower=False)
    if torch.compiler.is_compiling() or mask.requires_grad:
        return mask if has_sinks else _levelled(mask)
    return _prepared_once(mask, layer, has_sinks)


def _lowest(mask: Tensor) -> float:
    """A model that writes this value, or a lower one, means to hide the key."""
    return HIDDEN if mask.dtype == torch.float16 else -1e30


def _levelled(mask: Tensor, may_lower: bool = True) -> Tensor:
    """Shift the rows that are far from zero, which leaves their softmax as it is unless there are sinks.

    The kernels would take a very low row to hide every key.
    """
    if mask.dtype in (torch.bool, torch.float16) or not mask.numel():
        return mask
    mask = collapsed(mask)
    highest = mask.detach().amax(-1, keepdim=True)
    is_far = (highest.abs() if may_lower else -highest) >= _FAR_FROM_ZERO
    return mask - highest.where(is_far & (highest > _lowest(mask)), 0)


class _Preparation(NamedTuple):
    mask: PreparedMask
    identity: tuple[int, int, bool]  # the model's configuration, the tensor's version, and `has_sinks`
    layers: set[int]


_preparations = WeakIdKeyDictionary()


def _prepared_once(mask: Tensor, layer: object, has_sinks: bool) -> PreparedMask:
    """The first layer of a forward pass prepares the mask.

    Under inference mode nothing records a change in place. So a layer that comes back means a new pass.
    """
    identity = id(getattr(layer, "config", layer)), -1 if mask.is_inference() else mask._version, has_sinks
    known: _Preparation | None = _preparations.get(mask)
    if known is None or known.identity != identity or id(layer) in known.layers:
        values = mask.detach() if has_sinks else _levelled(mask)  # an entry must not keep its own key alive
        known = _preparations[mask] = _Preparation(prepare_mask(_narrowed(values)), identity, set())
    known.layers.add(id(layer))
    return known.mask


def _narrowed(mask: Tensor) -> Tensor:
    """In fp16, which the kernels read fastest, if that changes nothing."""
    if mask.dtype in (torch.bool, torch.float16) or not may_read(mask):
        return mask
    mask = collapsed(mask)
    narrow = mask.half()
    return narrow if ((narrow.to(mask.dtype) == mask) | (mask <= HIDDEN)).all() else mask
