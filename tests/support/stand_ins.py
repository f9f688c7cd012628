"""The parts of CuPy, JAX and Numba that ptxwheel touches, over the fake driver, where they cannot run.

They show what ptxwheel asks of each library. test_on_gpu.py runs the libraries themselves.
"""

import contextlib
import sys
import weakref
from types import SimpleNamespace

import numpy as np

from ptxwheel.devices.cuda import dlpack
from tests.support.fake_driver import inside


def install_cupy():
    """Set `cupy.current` to change its stream."""

    class ndarray:
        def __init__(self, host, device=0):
            self.host, self.device = host, SimpleNamespace(id=device)
            self.data = SimpleNamespace(ptr=host.ctypes.data)
            self.shape, self.strides = host.shape, host.strides
            self.dtype, self.itemsize = host.dtype, host.itemsize
            inside.InterfaceArray(host, device)

    @contextlib.contextmanager
    def device(index):
        before, cupy.device = cupy.device, index
        yield
        cupy.device = before

    cupy = sys.modules["cupy"] = SimpleNamespace(
        current=0,
        device=0,
        ndarray=ndarray,
        empty=lambda shape, dtype: ndarray(np.empty(shape, dtype), cupy.device),
        cuda=SimpleNamespace(Device=device, get_current_stream=lambda _: SimpleNamespace(ptr=cupy.current)),
    )
    return cupy


def install_jax(own_stream):
    """`own_stream` is the one on which JAX waits for arrays that it imports.

    `jax.computations` gains the arrays that each jitted call uses.
    """

    class Array(inside.DLPackArray):
        def devices(self):
            return {self.device}

    class Tracer(Array):
        pass

    def empty(size, dtype, device):
        return Array(inside.InterfaceArray(np.zeros(size, dtype), device).host, device)

    def jit(function, keep_unused=False):
        assert keep_unused, "JAX would drop the arguments that the function does not read"
        return lambda *arrays: jax.computations.append([weakref.ref(array) for array in arrays])

    def from_dlpack(array):
        view, _ = dlpack.read(array, "the result", own_stream)
        host = inside.memory(view.pointer, int(np.prod(view.shape)), view.dtype).reshape(view.shape)
        result = Array(host, view.device)
        result.capsule = view.owner
        return result

    jax = sys.modules["jax"] = SimpleNamespace(
        Array=Array,
        jit=jit,
        computations=[],
        core=SimpleNamespace(Tracer=Tracer),
        numpy=SimpleNamespace(empty=empty, from_dlpack=from_dlpack),
    )
    return jax


def install_numba():
    class DeviceNDArray(inside.InterfaceArray):
        __cuda_ndarray__ = True

        def __init__(self, host, stream=0, owner=None):
            super().__init__(host, stream=stream or None)
            self.stream, self.owner = stream, owner

    def as_cuda_array(array, sync=True):
        assert not sync, "Numba would wait for the GPU"
        interface = array.__cuda_array_interface__
        host = inside.memory(interface["data"][0], int(np.prod(interface["shape"])), interface["typestr"])
        return DeviceNDArray(host.reshape(interface["shape"]), interface["stream"], array)

    cuda = sys.modules["numba.cuda"] = SimpleNamespace(
        DeviceNDArray=DeviceNDArray, as_cuda_array=as_cuda_array, gpus=[contextlib.nullcontext()]
    )
    return cuda
