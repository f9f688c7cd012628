"""Reads torch's tensors directly, since DLPack would be too slow for the path of every call."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ptxwheel.arrays.libraries import Library, Queue, host_array_error
from ptxwheel.arrays.view import ITEM_SIZES, ArrayView
from ptxwheel.errors import ArgumentTypeError, UnsupportedError

_new_view: Callable[..., ArrayView] = tuple.__new__  # skips the slower keyword handling


class Torch(Library):
    frees_in_stream_order = True

    def __init__(self, torch: Any) -> None:
        self._types = {name: getattr(torch, name) for name in ITEM_SIZES if hasattr(torch, name)}
        self._names = {dtype: name for name, dtype in self._types.items()}
        self.new_storage = torch.UntypedStorage
        self._tensor, self._empty_like = torch.Tensor, torch.empty_like
        self._grad_enabled = torch.is_grad_enabled
        # The private call takes 0.14 microseconds and the public one 6.
        self.current_stream: Callable[[int], int] = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        )

    def device(self, array: Any, name: str) -> int:
        if not array.is_cuda:
            raise host_array_error(name, "host" if array.is_cpu else str(array.device))
        index: int = array.get_device()
        return index

    def stream(self, array: Any, device: int) -> tuple[int, object]:
        return self.current_stream(device), None

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        return self.read(array, name, queue.device), False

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

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, queue: Queue) -> ArrayView:
        return self.allocate(like, shape, dtype, queue.device)

    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str, device: int) -> ArrayView:
        # torch takes long to parse keywords and tuples, so each case passes as little as it can.
        if like.dtype is not (element := self._types[dtype]) or not shape:
            tensor = like.new_empty(*shape or ((),), dtype=element)
        elif type(like) is self._tensor and like.shape == shape and like.is_contiguous():
            tensor = self._empty_like(like)
        else:
            tensor = like.new_empty(*shape)
        return _new_view(ArrayView, (tensor.data_ptr(), shape, tensor.stride(), dtype, device, tensor))

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        return view.owner


class _WithoutPlainMemory(Torch):
    """A subclass of Tensor whose `data_ptr()` does not lead to its values."""

    def read(self, tensor: Any, name: str, device: int) -> ArrayView:
        raise ArgumentTypeError(
            f"{name} is a {type(tensor).__name__}, whose values are not in memory of its own: "
            "pass a plain dense tensor"
        )


def is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def mark_as_written(array: object) -> None:
    """Raise a torch tensor's version, so that a backward pass that saved its old values refuses to run.

    Other libraries' arrays, and torch's inference tensors, have no version.
    """
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def torch_library(tensor: Any) -> Torch:
    """Return the reader for a tensor's class."""
    return _reader(tensor.__class__)


@functools.cache
def _reader(kind: Any) -> Torch:
    torch = sys.modules["torch"]
    # Wrappers such as DTensor and jagged tensors dispatch in Python. A CausalBias only stands for a mask.
    is_wrapper = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_bias = issubclass(kind, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ()))
    return (_WithoutPlainMemory if is_wrapper or is_bias else Torch)(torch)
