"""The CUDA driver, through cuda-bindings, which is imported at the first call.

Every call names its device and leaves the thread's current context as it found it. Apart from `read`,
none waits for the GPU, and all are legal while a stream is being captured into a graph.
"""

from ptxwheel.devices import Device
from ptxwheel.driver.api import version
from ptxwheel.driver.context import relaxed_capture
from ptxwheel.driver.devices import current_device, device, device_count
from ptxwheel.driver.gpu import Gpu
from ptxwheel.driver.linker import link
from ptxwheel.driver.memory import Allocation, copy, pointer_device, read, release_unused, retain, zero
from ptxwheel.driver.modules import EntryPoint, LoadedModule, load_module
from ptxwheel.driver.streams import is_capturing, order, same_stream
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
    "pointer_device",
    "read",
    "relaxed_capture",
    "release_unused",
    "retain",
    "same_stream",
    "version",
    "zero",
]
