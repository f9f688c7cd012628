"""fattn's calls on torch tensors, in a form that `torch.compile` and autograd can follow.

Dispatching an operator costs about as much host time as the call itself, so plain eager calls skip it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ptxwheel.errors import ArgumentTypeError, UnsupportedError
from ptxwheel.fattn import PreparedMask
from ptxwheel.torch import operators


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`fattn(q, k, v, **options)`, without `out` and `stream`. A backward pass through it raises."""
    if "out" in options or "stream" in options:
        raise ArgumentTypeError('out= and stream= cannot be traced: call load_kernel("fattn") itself')
    require_tensors(q=q, k=k, v=v)
    if not _is_traced(q) and not _wants_gradient(q, k, v, *options.values()):
        return operators.kernel_for(q, "q")(q, k, v, **options)
    mask = options.get("mask")
    if isinstance(mask, PreparedMask):
        options.update(mask=mask.values, mask_classes=mask.classes, mask_shape=mask.shape)
    out, lse = operators.attention(q, k, v, **options)
    return (out, lse) if options.get("return_lse") else out


def prepare_mask(mask: Tensor) -> PreparedMask:
    """`fattn.prepare_mask(mask)`: cast and classify a mask once, for all layers."""
    require_tensors(mask=mask)
    if _wants_gradient(mask):
        raise UnsupportedError("mask requires a gradient, which preparing it would lose: detach it")
    if not _is_traced(mask):
        return operators.kernel_for(mask, "mask").prepare_mask(mask)
    # The result's size must follow from the shape alone, as a compiler may change strides.
    mask = mask[(None,) * (4 - mask.dim())]
    for axis in range(mask.dim()):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            mask = mask.narrow(axis, 0, 1)
    values, classes = operators.prepare_mask(mask.contiguous())
    return PreparedMask(values, classes, tuple(mask.shape))


def append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, kv_lengths: Tensor, **options: Any
) -> tuple[Any, Any]:
    """`fattn.append(...)`: write new keys and values into a cache. Gives q, rotated, and the new lengths."""
    require_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    if _wants_gradient(k_cache, v_cache, k, v, *options.values()):
        raise UnsupportedError(
            "a tensor requires a gradient, and writing to a KV cache has no backward pass: "
            "call this under torch.no_grad() or torch.inference_mode()"
        )
    if not _is_traced(k_cache):
        return operators.kernel_for(k_cache, "k_cache").append(k_cache, v_cache, k, v, kv_lengths, **options)
    rotated, lengths = operators.append(k_cache, v_cache, k, v, kv_lengths, **options)
    q = options.get("q")
    return q if q is None or options.get("rotary_cos") is None else rotated, lengths


def require_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentTypeError(f"{name} must be a torch tensor, not {type(tensor).__name__}")


def _is_traced(tensor: Tensor) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def _wants_gradient(*values: object) -> bool:
    if forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in values
    ):
        raise UnsupportedError("ptxwheel's attention has no forward-mode derivative: use PyTorch's own")
    return torch.is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in values
    )
