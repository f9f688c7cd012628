"""What the libraries that we stand in for accept and fattn does not.

That is odd head sizes, autocast, and tensors in the place of numbers.
"""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentTypeError, UnsupportedError
from ptxwheel.torch.calls import attention
from ptxwheel.torch.modes import autocast_type

HEAD_SIZE_STEP = 8


def number(value: Any, name: str) -> Any:
    """A Python number in place of a tensor of one element. Reading one from a GPU waits for that GPU."""
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise ArgumentTypeError(f"{name} must be one number, not a tensor of shape {list(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires a gradient, but is read as a plain number: detach it")
    return value.item()


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors as `torch.autocast`, if it is on, would give them to PyTorch's attention."""
    if (dtype := autocast_type(q)) is None:
        return q, k, v
    q, k, v = [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v)]
    return q, k, v


def attention_of_any_head_size(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`attention`, on zero-padded copies where a head size is not one that the kernels take."""
    if q.is_nested or v.is_nested or min(q.dim(), k.dim(), v.dim()) == 0:
        return attention(q, k, v, **options)  # which says what is wrong
    if options.get("kv_format") is not None:  # the last axis of such a cache counts bytes
        return attention(q, k, v, **options)
    qk_size, v_size = q.shape[-1], v.shape[-1]
    if (qk_size % HEAD_SIZE_STEP == 0 and v_size % HEAD_SIZE_STEP == 0) or k.shape[-1] != qk_size:
        return attention(q, k, v, **options)
    if options.get("scale") is None:
        options["scale"] = qk_size**-0.5
    result = attention(_padded(q), _padded(k), _padded(v), **options)
    if options.get("return_lse"):
        return result[0][..., :v_size].contiguous(), result[1]
    return result[..., :v_size].contiguous()


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % HEAD_SIZE_STEP
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor
