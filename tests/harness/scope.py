"""Host arrays in the place of a GPU's. A kernel may touch only those that its own call has named."""

import ctypes
import sys
import threading

import ml_dtypes
import numpy as np

from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError

current = threading.local()


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def region(view, writable):
    if 0 in view.shape:
        return 0, 0, False
    item = ITEM_SIZES[view.dtype]
    reaches = [(size - 1) * stride * item for size, stride in zip(view.shape, view.strides, strict=True)]
    first, last = sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)
    return view.pointer + first, view.pointer + last + item, writable


def numpy_view(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return ArrayView(array.ctypes.data, array.shape, strides, array.dtype.name, 0, array)


def zero(pointer, nbytes, device, stream):
    ctypes.memset(pointer, 0, nbytes)


def _is_torch(array):
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


class HostScope:
    device = stream = 0

    def __init__(self, array, name, stream=None):
        self._like = array
        self.regions = []
        self.allocated_bytes = 0
        self._describe(array, name)
        current.scope = self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        pass

    def view(self, array, name, writable=False):
        view = self._describe(array, name)
        if writable and isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ArgumentError(f"{name} is written in place, but it is read-only")
        # A prepared mask's buffers are ours to refill, even where their library calls them immutable.
        self.regions.append(region(view, writable or name == "out"))
        return view

    def empty(self, shape, dtype):
        """Full of NaN, since nothing may rely on what new memory holds."""
        if _is_torch(self._like):
            array = self._like.new_empty(tuple(shape), dtype=getattr(sys.modules["torch"], dtype))
        else:
            array = np.empty(shape, numpy_type(dtype))
        view = self._describe(array, "a result")
        begin, end, _ = region(view, True)
        ctypes.memset(begin, 0xFF, end - begin)
        self.regions.append((begin, end, True))
        self.allocated_bytes += end - begin
        return view

    def result(self, view):
        return view.owner

    @staticmethod
    def _describe(array, name):
        if isinstance(array, np.ndarray):
            return numpy_view(array)
        if not _is_torch(array):
            raise ArgumentTypeError(f"{name} must be a GPU array, not {type(array).__name__}")
        if array.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise UnsupportedError(f"{name} requires a gradient, and this kernel has no backward pass")
        dtype = str(array.dtype).removeprefix("torch.")
        return ArrayView(array.data_ptr(), tuple(array.shape), array.stride(), dtype, 0, array)
