"""For code that runs on the fake driver: launches, calls, streams, graphs, and arrays in "device" memory."""

import ctypes
import functools
import os
import struct
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from tests.support.fake_driver import read_calls


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def ok(result):
    """The value of a call to cuda-bindings, which must succeed."""
    assert not result[0], result[0].name
    return result[-1]


def calls(*names):
    """The calls since the last `forget_calls`; see `read_calls`."""
    return read_calls(os.environ["FAKE_CUDA_LOG"], *names)


def forget_calls():
    open(os.environ["FAKE_CUDA_LOG"], "w").close()


def set_busy(busy):
    """While the GPU is busy, no event is complete."""
    _library().fake_set_busy(int(busy))


def set_quiet(quiet):
    """While it is quiet, calls are checked as usual, but no fault is injected and no success is logged."""
    _library().fake_set_quiet(int(quiet))


class Launch(NamedTuple):
    function: str
    image: bytes  # the cubin or PTX that was loaded
    grid: tuple
    block: tuple
    shared: int
    stream: int
    device: int
    arguments: list  # each parameter's bytes, by the sizes that the cubin declares
    cluster: tuple | None = None
    cooperative: bool = False
    dependent: bool = False

    def unpack(self, layout):
        """The arguments by a `struct` format that has no padding between them."""
        return struct.unpack("<" + layout, b"".join(self.arguments))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("image", ctypes.c_void_p),
        ("image_size", ctypes.c_size_t),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("device", ctypes.c_int),
        ("stream", ctypes.c_size_t),
        ("count", ctypes.c_size_t),
        ("sizes", ctypes.POINTER(ctypes.c_size_t)),
        ("arguments", ctypes.c_size_t),
        ("cluster", ctypes.c_uint * 3),
        ("cooperative", ctypes.c_int),
        ("dependent", ctypes.c_int),
    )


_hooks = []  # the library holds their addresses


def watch_launches(run=None):
    """A list that gains each `Launch` when it runs: at once, or at each replay if it was captured.

    `run(launch)` may do the kernel's work, on `memory(...)`.
    """
    seen = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(_Launch))
    def hook(pointer):
        raw = pointer.contents
        sizes = raw.sizes[: raw.count]
        arguments = [ctypes.string_at(raw.arguments + sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        image = ctypes.string_at(raw.image, raw.image_size)
        launch = Launch(
            raw.name.decode(),
            image,
            (*raw.grid,),
            (*raw.block,),
            raw.shared,
            raw.stream,
            raw.device,
            arguments,
            (*raw.cluster,) if raw.cluster[0] else None,
            bool(raw.cooperative),
            bool(raw.dependent),
        )
        seen.append(launch)
        if run:
            run(launch)

    _hooks.append(hook)
    _library().fake_on_launch(hook)
    return seen


def memory(pointer, count, dtype):
    """Device memory as a NumPy array."""
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(pointer), dtype)


def adopt(pointer, nbytes, device):
    """Tell the driver that some host memory is a device's."""
    _library().fake_adopt(ctypes.c_void_p(pointer), ctypes.c_size_t(nbytes), device)


def read_tensor_map(descriptor):
    address, rank, *fields = struct.unpack_from("<11Q7H", descriptor)
    rank &= 0xFF  # the rest of its word is flags
    return {
        "address": address,
        "shape": tuple(fields[:rank]),
        "byte_strides": tuple(fields[5 : 4 + rank]),
        "box": tuple(fields[9 : 9 + rank]),
        "item_size": fields[14],
        "swizzle": fields[15],
    }


def set_device(device):
    """What cudaSetDevice does."""
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(device))))


def push_new_context(device):
    assert _library().fake_push_new_context(device) == 0


def current_context():
    return int(ok(cu.cuCtxGetCurrent()))


def capture_mode():
    """The calling thread's: 0 is the default, and 2 is relaxed."""
    mode = ok(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(0)))
    cu.cuThreadExchangeStreamCaptureMode(mode)
    return int(mode)


def new_stream(blocking=False):
    """A stream of the current context."""
    return int(ok(cu.cuStreamCreate(0 if blocking else 1)))


@contextmanager
def capture(stream):
    """Capture a stream in the strictest mode. Yields a function that replays the graph after the block."""
    graphs = []
    ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    yield lambda: ok(cu.cuGraphLaunch(graphs[0], stream))
    graphs.append(ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0)))


class InterfaceArray:
    """A NumPy array, `host`, posing as a GPU array through `__cuda_array_interface__`."""

    def __init__(self, host, device=0, stream=None):
        self.host, self.dtype = host, host.dtype
        self.__cuda_array_interface__ = host.__array_interface__ | {"stream": stream}
        low, high = np.lib.array_utils.byte_bounds(host)
        adopt(low, high - low, device)


class DLPackArray:
    """The same through DLPack alone. `streams` lists the streams that consumers have named."""

    def __init__(self, host, device=0):
        self.host, self.device, self.streams = host, device, []

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        brain = self.host.dtype.name == "bfloat16"  # which NumPy will not export
        capsule = (self.host.view(np.uint16) if brain else self.host).__dlpack__(max_version=max_version)
        opener = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
        name, header = (b"dltensor_versioned", 32) if max_version else (b"dltensor", 0)
        tensor = opener(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name) + header
        memory(tensor + 8, 2, np.int32)[:] = self.__dlpack_device__()
        if brain:
            memory(tensor + 20, 1, np.uint8)[0] = 4
        return capsule
