"""Reads torch's tensors directly, since DLPack would be too slow for the path of every call."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ptxwheel.devices.views import ITEM_SIZES, ArrayView, is_instance
from ptxwheel.errors import ArgumentTypeError, UnsupportedError

_new_view: Callable[..., ArrayView] = tuple.__new__  # skips the slower keyword handling


class TensorReader:
    def __init__(self, torch: Any) -> None:
        self._types = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
        self._names = {dtype: name for name, dtype in self._types.items()}
        self._tensor, self._empty_like = torch.Tensor, torch.empty_like
        self._grad_enabled = torch.is_grad_enabled

    def read(self, tensor: Any, name: str, device: int) -> ArrayView:
        if tensor.requires_grad and self._grad_enabled():
            raise UnsupportedError(
                f"{name} requires a gradient, and a direct call of a kernel has no backward pass: use its "
                "operator, such as ptxwheel.torch.attention, or torch.no_grad(), or detach the tensor"
            )
        dtype = self._names.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")
        if tensor.is_neg() or (dtype[0] == "c" and tensor.is_conj()):
            raise ArgumentTypeError(f"{name} is a lazy view: pass its .resolve_conj().resolve_neg()")
        try:
            return _new_view(
                ArrayView, (tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, device, tensor)
            )
        except RuntimeError as error:
            raise ArgumentTypeError(f"{name} must be a plain dense tensor: {error}") from error

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str, device: int) -> ArrayView:
        # torch takes long to parse keywords and tuples, so each case passes as little as it can.
        if like.dtype is not (element := self._types[dtype]) or not shape:
            tensor = like.new_empty(*shape or ((),), dtype=element)
        elif type(like) is self._tensor and like.shape == shape and like.is_contiguous():
            tensor = self._empty_like(like)
        else:
            tensor = like.new_empty(*shape)
        return _new_view(ArrayView, (tensor.data_ptr(), shape, tensor.stride(), dtype, device, tensor))


def is_tensor(array: object) -> bool:
    return is_instance(array, "torch", "Tensor")


def mark_as_written(array: object) -> None:
    """Raise a torch tensor's version, so that a backward pass that saved its old values refuses to run.

    Other libraries' arrays, and torch's inference tensors, have no version.
    """
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


@functools.cache
def has_plain_memory(kind: Any) -> bool:
    """Whether `data_ptr()` leads to the values of a tensor of this class."""
    # Wrappers such as DTensor and jagged tensors dispatch in Python. A CausalBias only stands for a mask.
    is_wrapper = kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
    is_bias = issubclass(kind, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ()))
    return not (is_wrapper or is_bias)


def no_plain_memory_error(tensor: object, name: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name} is a {type(tensor).__name__}, whose values are not in memory of its own: "
        "pass a plain dense tensor"
    )
