"""The seam between ptxwheel and the devices that run kernels.

`interface` says what a device does. Each subpackage is one kind of device, with its own loading, arrays and
cache key, and is imported only when it is opened. A new kind is one more subpackage, and a name in `opening`.
"""

from ptxwheel.devices.interface import ComputeDevice, LoadedCode
from ptxwheel.devices.opening import open_device
from ptxwheel.hardware import CPU, Device, DeviceId, Dimensions, nominal_device

__all__ = [
    "CPU",
    "ComputeDevice",
    "Device",
    "DeviceId",
    "Dimensions",
    "LoadedCode",
    "nominal_device",
    "open_device",
]
