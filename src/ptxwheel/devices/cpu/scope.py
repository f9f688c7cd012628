"""NumPy arrays and CPU torch tensors, for kernels on the CPU device."""

import ctypes
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any, Self

from ptxwheel.cpu.memory import ALIGNMENT, POISON, Allocation, Grant, region_of
from ptxwheel.devices.torch_tensors import (
    TensorReader,
    has_plain_memory,
    is_tensor,
    mark_as_written,
    no_plain_memory_error,
)
from ptxwheel.devices.views import ArrayView, byte_count, element_strides, is_host_array, is_instance
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.hardware import CPU, DeviceId

_NO_GPU = -1  # the index in a view of host memory
_reader = functools.cache(TensorReader)


def numpy_type(name: str) -> Any:
    """NumPy's type for one of ITEM_SIZES. bfloat16 and the 8-bit floats come from ml_dtypes."""
    numpy = importlib.import_module("numpy")
    if hasattr(numpy, name) or name == "bool":
        return numpy.dtype(name)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise UnsupportedError(f"NumPy arrays of {name} need ml_dtypes: install ptxwheel[cpu]") from None


def _describe(array: Any, name: str) -> tuple[ArrayView, int, bool]:
    """The view, the size of an element, and whether the array may be written."""
    if not is_host_array(array):
        given = f"on {array.device}" if is_tensor(array) else f"of type {type(array).__name__}"
        raise ArgumentTypeError(
            f"{name} is {given}, but a kernel on the CPU device takes a NumPy array or a CPU torch tensor"
        )
    if is_tensor(array):
        if not has_plain_memory(array.__class__):
            raise no_plain_memory_error(array, name)
        return _reader(sys.modules["torch"]).read(array, name, _NO_GPU), array.element_size(), True
    if array.dtype.hasobject or not array.dtype.isnative:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}, which a kernel cannot read: cast it")
    if is_instance(array, "numpy.ma", "MaskedArray"):
        raise ArgumentTypeError(f"{name} is a masked array: pass its data")
    strides = element_strides(array.strides, array.itemsize or 1, name)
    pointer, read_only = array.__array_interface__["data"]
    return (
        ArrayView(pointer, array.shape, strides, array.dtype.name, _NO_GPU, array),
        array.itemsize,
        not read_only,
    )


class HostScope:
    """One call on the CPU device. Its kernels may touch the arrays that it has viewed or made."""

    device: DeviceId = CPU
    stream = 0  # a launch has finished when it returns

    def __init__(self, array: object, name: str, stream: object = None) -> None:
        if not is_host_array(array):
            _describe(array, name)
        self._first: Any = array
        self._grant = Grant()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._grant.close()
        self._first = None

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        view, item_size, may_write = _describe(array, name)
        if writable:
            if not may_write:
                raise ArgumentError(f"{name} is written in place, but it is read-only")
            mark_as_written(array)
        self._grant.add(
            region_of(
                view.pointer, view.shape, [item_size * n for n in view.strides], item_size, may_write, name
            ),
            array,
        )
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        """Full of NaN, so that a kernel that relies on new memory gives a result that shows it."""
        nbytes = byte_count(shape, dtype)
        if is_tensor(self._first):
            array = self._first.new_empty(tuple(shape), dtype=getattr(sys.modules["torch"], dtype))
        else:
            raw = sys.modules["numpy"].empty(nbytes + ALIGNMENT, "uint8")
            start = -raw.ctypes.data % ALIGNMENT
            array = raw[start : start + nbytes].view(numpy_type(dtype)).reshape(shape)
        view = self.view(array, f"a new array of {list(shape)} {dtype}")
        ctypes.memset(view.pointer, POISON, nbytes)
        return view

    def workspace(self, nbytes: int) -> int:
        memory = Allocation(nbytes, "the workspace")
        self._grant.keep(memory)
        return memory.pointer

    def result(self, view: ArrayView) -> object:
        return view.owner
