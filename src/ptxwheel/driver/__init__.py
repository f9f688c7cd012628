"""The CUDA driver, through cuda-bindings, which is imported at the first call.

Every call names its device and leaves the thread's current context as it found it. The host waits for the GPU
only in `read`, in the `timing` module, and when it frees an `Allocation` that came from no pool. All other
calls are legal while a stream is being captured into a graph, except writing a variable on that stream.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ptxwheel.hardware import Device

if TYPE_CHECKING:
    from ptxwheel.driver.api import version
    from ptxwheel.driver.context import outside_capture, relaxed_capture
    from ptxwheel.driver.devices import current_device, device, device_count
    from ptxwheel.driver.entry_point import EntryPoint
    from ptxwheel.driver.finalizers import when_dropped
    from ptxwheel.driver.gpu import Gpu
    from ptxwheel.driver.memory import Allocation, copy, pointer_device, read, zero
    from ptxwheel.driver.modules import LoadedModule, link, load_module
    from ptxwheel.driver.retention import release_unused, retain
    from ptxwheel.driver.streams import is_capturing, order, rejoin_capture, same_stream
    from ptxwheel.driver.tensor_map import TensorMap

__all__ = [
    "Allocation",
    "Device",
    "EntryPoint",
    "Gpu",
    "LoadedModule",
    "TensorMap",
    "copy",
    "current_device",
    "device",
    "device_count",
    "is_capturing",
    "link",
    "load_module",
    "order",
    "outside_capture",
    "pointer_device",
    "read",
    "rejoin_capture",
    "relaxed_capture",
    "release_unused",
    "retain",
    "same_stream",
    "version",
    "when_dropped",
    "zero",
]

# Each is imported at its first use. Loading a module needs few of them.
_HOMES = {
    "api": "version",
    "context": "outside_capture relaxed_capture",
    "devices": "current_device device device_count",
    "entry_point": "EntryPoint",
    "finalizers": "when_dropped",
    "gpu": "Gpu",
    "memory": "Allocation copy pointer_device read zero",
    "modules": "LoadedModule link load_module",
    "retention": "release_unused retain",
    "streams": "is_capturing order rejoin_capture same_stream",
    "tensor_map": "TensorMap",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names.split():
                return globals().setdefault(name, getattr(import_module(f"{__name__}.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
