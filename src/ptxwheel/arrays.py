"""Describes other libraries' arrays as pointers, shapes and strides, without a copy and in stream order.

A kernel's Python interface makes one scope for each call:

    with kernel.scope_for(x, "x", stream) as scope:
        source = scope.view(x, "x")
        target = scope.empty(source.shape, source.dtype)
        function.launch(pack(source.pointer, target.pointer), grid, block, 0, scope.stream)
        return scope.result(target)

No array library is imported here. Each is only used once a caller has passed one of its arrays.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ptxwheel.devices.interface import Scope
from ptxwheel.devices.opening import default_takes_host_arrays, open_device
from ptxwheel.devices.torch_tensors import mark_as_written
from ptxwheel.devices.views import (
    ITEM_SIZES,
    ArrayView,
    contiguous_strides,
    is_array,
    is_host_array,
    stream_handle,
)
from ptxwheel.hardware import DeviceId

if TYPE_CHECKING:
    from ptxwheel.devices.cpu.scope import HostScope
    from ptxwheel.devices.cuda.device_array import DeviceArray
    from ptxwheel.devices.cuda.scopes import gpu_scope_for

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

# Each belongs to one kind of device, which a program that uses another should not pay for importing.
_HOMES = {"HostScope": "cpu.scope", "DeviceArray": "cuda.device_array", "gpu_scope_for": "cuda.scopes"}


def scope_for(array: object, name: str, stream: object = None) -> Scope:
    """Begin a call on an array's device, and on `stream`, or else its library's current one.

    A host array is refused unless `PTXWHEEL_DEVICE=cpu`. `Kernel.scope_for` goes by the kernel's device.
    """
    begin = (
        open_device().scope if is_host_array(array) and default_takes_host_arrays() else _own("gpu_scope_for")
    )
    scope: Scope = begin(array, name, stream)
    return scope


def default_stream(device: DeviceId) -> int:
    """The stream for a call with no array: the current one of torch or CuPy, if either is in use."""
    return open_device(device).default_stream()


def _own(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"ptxwheel.devices.{_HOMES[name]}"), name)


if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name
    __getattr__ = _own
