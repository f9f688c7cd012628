"""NumPy arrays and CPU torch tensors, for the devices that take them."""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptxwheel.devices.torch_tensors import (
    TensorReader,
    has_plain_memory,
    is_tensor,
    mark_as_written,
    no_plain_memory_error,
)
from ptxwheel.devices.views import ArrayView, byte_count, element_strides, is_host_array, is_instance
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError

_NO_GPU = -1  # the index in a view of host memory
_ALIGNMENT = 256
_reader = functools.cache(TensorReader)


class HostArray(NamedTuple):
    view: ArrayView
    item_size: int
    may_write: bool

    @property
    def byte_strides(self) -> list[int]:
        return [self.item_size * stride for stride in self.view.strides]


def numpy_type(name: str) -> Any:
    """NumPy's type for one of ITEM_SIZES. bfloat16 and the 8-bit floats come from ml_dtypes."""
    numpy = importlib.import_module("numpy")
    if hasattr(numpy, name) or name == "bool":
        return numpy.dtype(name)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise UnsupportedError(f"NumPy arrays of {name} need ml_dtypes: pip install ml_dtypes") from None


def describe(array: Any, name: str, where: str, writable: bool = False) -> HostArray:
    """`where` is the device, as an error names it. `writable` says that the call writes to the array."""
    if not is_host_array(array):
        given = f"on {array.device}" if is_tensor(array) else f"of type {type(array).__name__}"
        raise ArgumentTypeError(
            f"{name} is {given}, but a kernel on {where} takes a NumPy array or a CPU torch tensor"
        )
    if is_tensor(array):
        if not has_plain_memory(array.__class__):
            raise no_plain_memory_error(array, name)
        view = _reader(sys.modules["torch"]).read(array, name, _NO_GPU)
        if writable:
            mark_as_written(array)
        return HostArray(view, array.element_size(), True)
    if array.dtype.hasobject or not array.dtype.isnative:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}, which a kernel cannot read: cast it")
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise ArgumentTypeError(f"{name} is a masked array: pass its data")
    strides = element_strides(array.strides, array.itemsize or 1, name)
    pointer, read_only = array.__array_interface__["data"]
    if writable and read_only:
        raise ArgumentError(f"{name} is written in place, but it is read-only")
    view = ArrayView(pointer, array.shape, strides, array.dtype.name, _NO_GPU, array)
    return HostArray(view, array.itemsize, not read_only)


def new_array(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """A contiguous array of `like`'s kind."""
    if is_tensor(like):
        return like.new_empty(tuple(shape), dtype=getattr(sys.modules["torch"], dtype))
    nbytes = byte_count(shape, dtype)
    raw = sys.modules["numpy"].empty(nbytes + _ALIGNMENT, "uint8")
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes].view(numpy_type(dtype)).reshape(shape)
