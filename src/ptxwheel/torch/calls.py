"""fattn's calls on torch tensors, in a form that `torch.compile` and autograd can follow.

Plain eager calls go straight to the kernel. All others go through the operators.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch import modes, operators
from ptxwheel.torch.loaded_kernels import has_kernels
from ptxwheel.torch.modes import is_watched, may_autocast
from ptxwheel.torch.sdpa_masks import collapsed, is_causal_bias

HALF_TYPES = (torch.float16, torch.bfloat16)
_kernel_on_gpu = operators._kernels.get
_is_grad_enabled = torch.is_grad_enabled


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`fattn(q, k, v, **options)`, without `out` and `stream`. A backward pass through it raises."""
    if "out" in options or "stream" in options:
        raise ArgumentTypeError('out= and stream= cannot be traced: call load_kernel("fattn") itself')
    require_tensors(q=q, k=k, v=v)
    tensors = _tensors_among(q, k, v, *options.values())
    if not modes.needs_operator(tensors):
        return operators.kernel_for(q, "q")(q, k, v, **options)
    mask = options.get("mask")
    if isinstance(mask, PreparedMask):
        options.update(mask=mask.values, mask_classes=mask.classes, mask_shape=mask.shape)
    out, lse = operators.attention.dispatch(tensors, (q, k, v), options)
    return (out, lse) if options.get("return_lse") else out


def prepare_mask(mask: Tensor) -> PreparedMask:
    """`fattn.prepare_mask(mask)`: cast and classify a mask once, for all layers."""
    require_tensors(mask=mask)
    tensors = _tensors_among(mask)
    if modes.wants_gradient(tensors):
        raise UnsupportedError("mask requires a gradient, which preparing it would lose: detach it")
    if not modes.needs_operator(tensors):
        prepared: PreparedMask = operators.kernel_for(mask, "mask").prepare_mask(mask)
        return prepared
    # The result's size must follow from the shape alone, as a compiler may change strides.
    mask = collapsed(mask[(None,) * (4 - mask.dim())]).contiguous()
    values, classes = operators.prepare_mask(mask)
    return PreparedMask(values, classes, tuple(mask.shape))


def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, **options: Any
) -> tuple[Any, Any]:
    """`fattn.append(...)`: write new keys and values into a cache. Gives q, rotated, and the new lengths."""
    require_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    arguments = k_cache, v_cache, k, v, kv_lengths
    tensors = _tensors_among(*arguments, *options.values())
    if not modes.needs_operator(tensors):
        result: tuple[Any, Any] = operators.kernel_for(k_cache, "k_cache").append(*arguments, **options)
        return result
    rotated, lengths = operators.append.dispatch(tensors, arguments, options)
    q = options.get("q")
    return q if q is None or options.get("rotary_cos") is None else rotated, lengths


def direct_kernel(q: Any, k: Any, v: Any) -> Any:
    """fattn, if these are plain half-precision tensors in a plain eager call, and otherwise None.

    It runs once for each layer and token of a model, so it asks torch as little as it can.
    """
    if (
        is_watched()
        or not (type(q) is type(k) is type(v) is Tensor)
        or q.dtype not in HALF_TYPES
        or q.is_nested
        or may_autocast()
        or (_is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
    ):
        return None
    return _kernel_on_gpu(q.get_device()) or (operators.kernel_for(q, "q") if has_kernels(q) else None)


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def _tensors_among(*values: object) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    _require_dense(tensors)
    return tensors


def _require_dense(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is not Tensor and is_causal_bias(tensor):
            raise ArgumentTypeError(
                "a CausalBias holds no values: pass causal=True, or give it to scaled_dot_product_attention"
            )
        if tensor.is_nested:
            raise ArgumentTypeError(
                "the kernels take no nested tensors: pass their values() with cu_seqlens, "
                "or give them to scaled_dot_product_attention"
            )
