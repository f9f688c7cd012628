"""Gives a real GPU's FlashAttention the CPU device's NumPy interface, so that one test serves both."""

import ctypes
import math

import numpy as np

from ptxwheel import driver, load_kernel
from ptxwheel.arrays import ITEM_SIZES, DeviceArray
from ptxwheel.devices.cpu.scope import HostScope
from ptxwheel.devices.host_arrays import numpy_type
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context

_ALIGNMENT = 256


class _Mirror:
    """A copy on the GPU of a NumPy array's whole memory, at the same alignment."""

    def __init__(self, base, device):
        self._base, self._device = base, device
        self._begin, end = np.lib.array_utils.byte_bounds(base) if base.size else (0, 0)
        self._bytes = end - self._begin
        self._memory = driver.Allocation(self._bytes + _ALIGNMENT, device, 0)
        self._pointer = self._memory.pointer + self._begin % _ALIGNMENT
        if self._bytes:
            in_context(device, call, cuda().cuMemcpyHtoD, self._pointer, self._begin, self._bytes)

    def array(self, view):
        pointer = self._pointer + (view.ctypes.data - self._begin if view.size else 0)
        with HostScope(view, "an array") as scope:
            described = scope.view(view, "an array")
        return DeviceArray(described._replace(pointer=pointer, device=self._device, owner=self), 0)

    def copy_back(self):
        if self._bytes and self._base.flags.writeable:
            ctypes.memmove(self._begin, driver.read(self._pointer, self._bytes, self._device), self._bytes)


class GpuAttention:
    def __init__(self):
        self._kernel = load_kernel("fattn")
        self._kernel.planner = self._kernel.planner.trusting()  # the session survives a hang
        self.addons = self._kernel.addons
        self.properties, self.device, self.override = (
            self._kernel.properties,
            self._kernel.device,
            self._kernel.override,
        )

    @property
    def plans(self):
        return self._kernel.plans

    @property
    def backward_plans(self):
        return self._kernel.backward_plans

    def __call__(self, *args, **kwargs):
        return self._run(self._kernel, args, kwargs)

    def backward(self, *args, **kwargs):
        return self._run(self._kernel.backward, args, kwargs)

    def merge(self, *args, **kwargs):
        return self._run(self._kernel.merge, args, kwargs)

    def append(self, *args, **kwargs):
        return self._run(self._kernel.append, args, kwargs)

    def prepare_mask(self, *args, **kwargs):
        return self._run(self._kernel.prepare_mask, args, kwargs)

    def _run(self, function, args, kwargs):
        mirrors, originals = {}, {}

        def upload(value):
            if isinstance(value, list):
                return list(map(upload, value))
            if not isinstance(value, np.ndarray):
                return value
            base = value
            while isinstance(base.base, np.ndarray):
                base = base.base
            if id(base) not in mirrors:
                mirrors[id(base)] = _Mirror(base, self._kernel.device)
            array = mirrors[id(base)].array(value)
            originals[id(array)] = value, array
            return array

        def download(value):
            if isinstance(value, tuple):
                return tuple(map(download, value))
            if id(value) in originals:
                return originals[id(value)][0]
            if not isinstance(value, DeviceArray):
                return value
            size = math.prod(value.shape) * ITEM_SIZES[value.dtype]
            data = driver.read(value.view.pointer, size, value.device) if size else b""
            return np.frombuffer(data, numpy_type(value.dtype)).reshape(value.shape).copy()

        result = function(*map(upload, args), **{name: upload(value) for name, value in kwargs.items()})
        for mirror in mirrors.values():
            mirror.copy_back()
        return download(result)
