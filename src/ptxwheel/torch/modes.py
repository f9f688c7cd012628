"""Whether torch is watching a call: to compile it, trace it, transform it or differentiate it.

torch answers some of these questions quickly only through private names. Where one is missing, the answer
here is "perhaps", which sends the call the slower, public way.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling


def _perhaps() -> bool:
    return True


_has_dispatch_mode = getattr(torch._C, "_len_torch_dispatch_stack", _perhaps)
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", torch.jit.is_tracing)
_has_transform = getattr(torch._C, "_are_functorch_transforms_active", _perhaps)
may_autocast = getattr(torch._C, "_is_any_autocast_enabled", _perhaps)


def is_watched() -> bool:
    """Whether a kernel that is called directly, and not as an operator, might be missed."""
    return bool(
        is_compiling()
        or _has_dispatch_mode()
        or _is_jit_tracing()
        or _has_transform()
        or getattr(forward_ad, "_current_level", 0) >= 0
    )


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """The type that `torch.autocast` casts to on a tensor's device, or None if it is off."""
    device_type = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return None
    return torch.get_autocast_dtype(device_type)


def tensors_among(values: Collection[object]) -> list[Tensor]:
    """The values that are tensors, and the tensors in those that are lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def is_ordinary(tensor: Tensor) -> bool:
    """Whether its type is one whose memory holds its values, or a compiler's stand-in for such a type."""
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter or is_stand_in(tensor)


def is_stand_in(value: object) -> bool:
    """Whether it is a tensor that a compiler traces with, which has a shape and no values."""
    return type(value).__module__.startswith("torch._subclasses")


def is_transformed(tensors: Collection[Tensor]) -> bool:
    """Whether the call is inside `torch.vmap`, or another transform of `torch.func`."""
    if _has_transform is not _perhaps:
        return bool(_has_transform())
    return not is_compiling() and any(torch.func.debug_unwrap(each) is not each for each in tensors)


def has_tangent(tensors: Collection[Tensor]) -> bool:
    """Whether a tensor carries a forward-mode derivative."""
    return getattr(forward_ad, "_current_level", 0) >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    )


def wants_gradient(tensors: Collection[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def needs_operator(tensors: Collection[Tensor]) -> bool:
    """Whether a call must pass through torch's dispatcher, which costs about as much as the call itself."""
    return is_watched() or wants_gradient(tensors) or any(type(each) is not Tensor for each in tensors)
