"""Moves values to a device and back, with no GPU array library."""

from typing import Any

import numpy as np

from ptxwheel import driver
from ptxwheel.arrays import ArrayView, DeviceArray, contiguous_strides
from ptxwheel.arrays.host import numpy_type
from ptxwheel.arrays.view import byte_count
from ptxwheel.devices import CPU, DeviceId
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context
from ptxwheel.selftest.formats import Array, decode, encode


def upload(values: Array, dtype: str, device: DeviceId) -> Any:
    data = encode(values, dtype)
    if device == CPU:
        return np.frombuffer(data, numpy_type(dtype)).reshape(values.shape).copy()
    memory = driver.Allocation(len(data), device, 0)
    in_context(device, call, cuda().cuMemcpyHtoD, memory.pointer, data, len(data))
    strides = contiguous_strides(values.shape)
    return DeviceArray(ArrayView(memory.pointer, values.shape, strides, dtype, device, memory), 0)


def download(array: Any) -> Array:
    """The values as float64, once the kernels that write them have ended."""
    if isinstance(array, DeviceArray):
        data = driver.read(array.view.pointer, byte_count(array.shape, array.dtype), array.device)
    else:
        data = array.tobytes()
    return decode(data, str(array.dtype)).reshape(array.shape)
