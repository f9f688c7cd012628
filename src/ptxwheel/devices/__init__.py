"""What the CUDA driver and the CPU device have in common. Everything above them uses this interface."""

from ptxwheel.devices.interface import CPU, ComputeDevice, DeviceId, Dimensions, LoadedCode
from ptxwheel.devices.properties import Device, nominal_device

__all__ = ["CPU", "ComputeDevice", "Device", "DeviceId", "Dimensions", "LoadedCode", "nominal_device"]
