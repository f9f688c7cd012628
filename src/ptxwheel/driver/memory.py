"""Device memory in stream order: a pool, fills and copies."""

import ctypes
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from ptxwheel.driver import devices
from ptxwheel.driver.api import c_function, call, creation_lock, cuda
from ptxwheel.driver.context import in_context, outside_capture
from ptxwheel.driver.finalizers import when_dropped
from ptxwheel.driver.streams import LEGACY_STREAM, PER_THREAD_STREAM, is_capturing, rejoin_capture
from ptxwheel.errors import DriverError

# The device's default pool gives all its memory back at each synchronisation, so a decode loop would
# allocate anew for every token. Our pool keeps this much.
POOL_KEEPS_BYTES = 1 << 30

_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

_pools: dict[int, Any] = {}
_postponed: deque["_Block"] = deque()
_this_thread = threading.local()


def _pool(device: int) -> Any:
    """Return our pool on the device, or None where the driver has no pools, as on some virtual GPUs."""
    if device not in _pools:
        with creation_lock:
            if device not in _pools:
                supported = devices.attribute(device, "MEMORY_POOLS_SUPPORTED")
                _pools[device] = _create_pool(device) if supported else None
    return _pools[device]


def _create_pool(device: int) -> Any:
    cu = cuda()
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    pool = call(cu.cuMemPoolCreate, properties)
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    call(cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(POOL_KEEPS_BYTES))
    return pool


class _Block:
    def __init__(self, device: int, stream: int, stream_owner: object) -> None:
        self.device, self.stream, self.stream_owner = device, stream, stream_owner
        self.pointer = 0  # while it is not allocated
        self._thread = threading.get_ident()

    def allocate(self, nbytes: int, lasting: bool) -> None:
        cu, pool = cuda(), _pool(self.device)
        capturing = is_capturing(self.device, self.stream)
        self._in_graph = capturing and not lasting
        self._pooled = pool is not None and not (capturing and lasting)
        if self._pooled:
            self.pointer = int(call(cu.cuMemAllocFromPoolAsync, nbytes, pool, self.stream))
        else:
            self.pointer = int(call(cu.cuMemAlloc, nbytes))

    def free(self) -> None:
        # A graph needs its unpooled memory at every replay, and nothing tells us when the graph is destroyed.
        if self.pointer and (self._pooled or not self._in_graph):
            in_context(self.device, outside_capture, self._free)

    def _free(self) -> None:
        cu, stream = cuda(), self.stream
        if stream == PER_THREAD_STREAM and threading.get_ident() != self._thread:
            stream = LEGACY_STREAM  # which waits for every thread's own stream
        # A graph can only free what it has allocated.
        if hasattr(_this_thread, "postpones") or (not self._in_graph and is_capturing(self.device, stream)):
            _postponed.append(self)
            return
        pointer, self.pointer = self.pointer, 0  # after an interrupt, a leak is better than a second free
        (status,) = cu.cuMemFreeAsync(pointer, stream) if self._pooled else cu.cuMemFree(pointer)
        if self._in_graph and not status:
            rejoin_capture(self.device, stream)


class Allocation:
    """Memory that is usable on `stream` from now on, and is freed on that stream when this object is dropped.

    During a capture it belongs to the graph and exists only inside a replay, unless it is `lasting`.
    `stream_owner` is kept alive with it, so that the stream still exists when the memory is freed.
    """

    def __init__(
        self, nbytes: int, device: int, stream: int, stream_owner: object = None, *, lasting: bool = False
    ) -> None:
        block = _Block(device, stream, stream_owner)
        self._token = when_dropped(block.free)
        in_context(device, outside_capture, block.allocate, max(nbytes, 1), lasting)
        self.pointer = block.pointer


def postpone_frees_in_this_thread() -> None:
    """For a background thread: a stream's own thread could begin a capture just before a free on it."""
    _this_thread.postpones = True


def free_postponed() -> None:
    """Free the memory that was dropped during a capture or by a background thread."""
    for _ in range(len(_postponed)):
        with suppress(IndexError, DriverError):  # another thread has taken it, or its context has failed
            _postponed.popleft().free()


def zero(pointer: int, nbytes: int, device: int, stream: int) -> None:
    if nbytes:
        in_context(device, call, cuda().cuMemsetD8Async, pointer, 0, nbytes, stream)


def copy(destination: int, source: int, nbytes: int, device: int, stream: int) -> None:
    if nbytes:
        in_context(device, call, cuda().cuMemcpyDtoDAsync, destination, source, nbytes, stream)


def write(pointer: int, data: bytes, device: int) -> None:
    in_context(device, call, cuda().cuMemcpyHtoD, pointer, data, len(data))


def read(pointer: int, nbytes: int, device: int) -> bytes:
    """Copy device memory to the host. This waits for the work on the default stream."""
    buffer = bytearray(nbytes)
    in_context(device, call, cuda().cuMemcpyDtoH, buffer, pointer, nbytes)
    return bytes(buffer)


def pointer_device(pointer: int) -> int | None:
    """Return the device that a pointer was allocated on, or None for memory that CUDA does not know."""
    # Several releases of cuda-bindings return 0 for this attribute, whatever the driver says.
    ask = c_function("cuPointerGetAttribute", ctypes.POINTER(ctypes.c_int), ctypes.c_int, ctypes.c_uint64)
    index = ctypes.c_int(-1)
    return None if ask(index, _DEVICE_ORDINAL, pointer) or index.value < 0 else index.value
