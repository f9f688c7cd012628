"""Device memory in stream order: a pool, fills and copies, and keeping others' arrays alive."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from ptxwheel.driver import devices
from ptxwheel.driver.api import call, creation_lock, cuda
from ptxwheel.driver.context import Activation, relaxed_capture
from ptxwheel.driver.streams import is_capturing, record_event
from ptxwheel.errors import DriverError

# The device's default pool gives everything back at each synchronisation, so a decode loop would
# allocate anew for every token. Ours keeps this much.
POOL_KEEPS_BYTES = 1 << 30

_Item = TypeVar("_Item")
_pools: dict[int, Any] = {}
_retained: deque[tuple[int, Any, object]] = deque()  # device, event, what must live until the event
_postponed: deque["_Block"] = deque()


def _pool(device: int) -> Any:
    """Our pool on the device; None where the driver has no pools, as on some virtual GPUs."""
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
    def __init__(self, nbytes: int, device: int, stream: int, stream_owner: object, lasting: bool) -> None:
        cu = cuda()
        self.device, self.stream, self.stream_owner = device, stream, stream_owner
        with Activation(device), relaxed_capture():
            capturing = is_capturing(device, stream)
            self.in_graph = capturing and not lasting
            self.pooled = _pool(device) is not None and not (capturing and lasting)
            if self.pooled:
                self.pointer = int(call(cu.cuMemAllocFromPoolAsync, nbytes, _pool(device), stream))
            else:
                self.pointer = int(call(cu.cuMemAlloc, nbytes))

    def free(self) -> None:
        cu = cuda()
        if self.in_graph and not self.pooled:
            return  # every replay needs it, and nothing tells us of the graph's end
        with Activation(self.device), relaxed_capture():
            if not self.in_graph and is_capturing(self.device, self.stream):
                _postponed.append(self)  # a graph can only free what it allocated
            elif self.pooled:
                call(cu.cuMemFreeAsync, self.pointer, self.stream)
            else:
                call(cu.cuMemFree, self.pointer)


class Allocation:
    """Memory that is usable on `stream` from now on, and freed there when this object is dropped.

    During a capture it belongs to the graph and exists only inside a replay, unless it is `lasting`.
    `stream_owner` is kept for as long, so that the stream is still there to free it on.
    """

    _block: _Block | None = None

    def __init__(
        self, nbytes: int, device: int, stream: int, stream_owner: object = None, *, lasting: bool = False
    ) -> None:
        self._block = _Block(max(nbytes, 1), device, stream, stream_owner, lasting)
        self.pointer = self._block.pointer

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if self._block is not None and not exiting():
            with suppress(DriverError):  # a forked child or a failed context has nothing to free
                self._block.free()


def retain(owners: object, device: int, stream: int) -> None:
    """Keep objects alive until the work now on the stream is done and `release_unused` notices."""
    with Activation(device):
        _retained.append((device, record_event(stream), owners))


def release_unused() -> None:
    """Let go of all that the GPU has finished with. Waits for nothing."""
    for block in _drain(_postponed):
        with suppress(DriverError):
            block.free()
    for entry in _drain(_retained):
        device, event, _ = entry
        with Activation(device), relaxed_capture():
            (status,) = cuda().cuEventQuery(event)
            if status.name == "CUDA_ERROR_NOT_READY":
                # Stopping here keeps a call's cost constant when the host is far ahead of the GPU.
                _retained.appendleft(entry)
                return
            cuda().cuEventDestroy(event)


def _drain(queue: deque[_Item]) -> Iterator[_Item]:
    """Take out the items that are there now, beside other threads doing the same."""
    with suppress(IndexError):
        for _ in range(len(queue)):
            yield queue.popleft()


def zero(pointer: int, nbytes: int, device: int, stream: int) -> None:
    if nbytes:
        with Activation(device):
            call(cuda().cuMemsetD8Async, pointer, 0, nbytes, stream)


def copy(destination: int, source: int, nbytes: int, device: int, stream: int) -> None:
    if nbytes:
        with Activation(device):
            call(cuda().cuMemcpyDtoDAsync, destination, source, nbytes, stream)


def read(pointer: int, nbytes: int, device: int) -> bytes:
    """Copy device memory to the host. Unlike the rest of this package, it waits for the default stream."""
    buffer = bytearray(nbytes)
    with Activation(device):
        call(cuda().cuMemcpyDtoH, buffer, pointer, nbytes)
    return bytes(buffer)


def pointer_device(pointer: int) -> int | None:
    """The device that a pointer was allocated on; None for memory that CUDA does not know."""
    cu = cuda()
    status, index = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer
    )
    return None if status else int(index)
