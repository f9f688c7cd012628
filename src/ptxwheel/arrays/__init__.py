"""Describes other libraries' arrays as pointers, shapes and strides, without a copy and in stream order.

A kernel's Python interface makes one scope for each call:

    with kernel.scope_for(x, "x", stream) as scope:
        source = scope.view(x, "x")
        target = scope.empty(source.shape, source.dtype)
        function.launch(pack(source.pointer, target.pointer), grid, block, 0, scope.stream)
        return scope.result(target)

No array library is imported here. Each is only used once a caller has passed one of its arrays.
"""

from ptxwheel.arrays.device_array import DeviceArray
from ptxwheel.arrays.host import HostScope
from ptxwheel.arrays.recognition import is_array
from ptxwheel.arrays.scope import Scope, default_stream, gpu_scope_for, scope_for
from ptxwheel.arrays.stream import stream_handle
from ptxwheel.arrays.torch_tensors import mark_as_written
from ptxwheel.arrays.view import ITEM_SIZES, ArrayView, contiguous_strides

__all__ = [
    "ITEM_SIZES",
    "ArrayView",
    "DeviceArray",
    "HostScope",
    "Scope",
    "contiguous_strides",
    "default_stream",
    "gpu_scope_for",
    "is_array",
    "mark_as_written",
    "scope_for",
    "stream_handle",
]
