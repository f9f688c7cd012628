"""Buffers: the device's own, those that stage copies, and imported host memory."""

import os
import threading
from collections import deque
from typing import Any, NamedTuple

from ptxwheel.errors import ArgumentError, DriverError, UnsupportedError
from ptxwheel.vulkan import structures
from ptxwheel.vulkan.context import Context
from ptxwheel.vulkan.quirks import imports_host_memory

_DEVICE_LOCAL, _HOST_COHERENT, _HOST_CACHED = 1, 2 | 4, 8
_UNUSABLE = 0x10 | 0x20 | 0x40 | 0x80  # lazily allocated, protected, and AMD's two kinds for debugging
_USAGE = 1 | 2 | 0x20 | 0x20000  # copies both ways, storage, and a device address
_HAS_ADDRESS, _HOST_ALLOCATION = 2, 0x80

_SMALLEST_BYTES = 4096
MOST_IDLE_BYTES = 128 << 20
_MOST_IDLE_BUFFERS = 64
LEAST_IMPORTED_BYTES = 256 << 10  # below this, a copy is quicker than pinning pages


class Buffer(NamedTuple):
    handle: int
    memory: int
    size: int
    address: int  # on the device
    host: int  # where the host sees its first byte, or 0


class Heap:
    """Keeps some released buffers, since drivers take long to allocate."""

    def __init__(self, context: Context) -> None:
        self._context, self.adapter = context, context.adapter
        properties = structures.MemoryProperties()
        context.vulkan.run("vkGetPhysicalDeviceMemoryProperties", self.adapter.handle, properties)
        self._types = [each.flags for each in properties.types[: properties.typeCount]]
        self._imports = imports_host_memory(self.adapter)
        self._lock = threading.Lock()
        self._idle: list[Buffer] = []
        self._released: deque[Buffer] = deque()  # the collector may release one while the lock is held
        self.live: dict[int, Buffer] = {}
        """Every buffer that exists, by its handle."""

    def take(self, nbytes: int, *, staging: bool = False) -> Buffer:
        self._context.require_usable()
        if nbytes > (largest := self.adapter.largest_allocation):
            raise UnsupportedError(
                f"An array spans {nbytes:,} bytes, and {self.adapter} allocates at most {largest:,} at once. "
                "Divide the call, or copy a view whose elements lie far apart."
            )
        step = max(1 << max(nbytes.bit_length() - 4, 0), _SMALLEST_BYTES)
        size = min(max(-(-nbytes // step), 1) * step, largest)
        with self._lock:
            for buffer in reversed(self._idle):
                if buffer.size == size and bool(buffer.host) == staging:
                    self._idle.remove(buffer)
                    return buffer
        try:
            return self._make(size, staging)
        except DriverError:
            self._trim(0)
            return self._make(size, staging)

    def release(self, buffer: Buffer) -> None:
        """The device must have finished with it."""
        if os.getpid() == self._context.vulkan.process:
            self._released.append(buffer)
            self._trim(MOST_IDLE_BYTES)

    def imported(self, begin: int, end: int) -> Buffer | None:
        """The pages around these host addresses, if that is worthwhile and the driver takes them.

        They must be writable: some drivers accept read-only pages, and then lose the device.
        """
        if not self._imports or end - begin < LEAST_IMPORTED_BYTES:
            return None
        page = self.adapter.import_alignment
        begin, end = begin // page * page, -(-end // page) * page
        try:
            return (
                self._make(end - begin, True, begin)
                if end - begin <= self.adapter.largest_allocation
                else None
            )
        except DriverError:  # such as the pages of a mapped file
            return None

    def destroy(self, buffer: Buffer) -> None:
        self.live.pop(buffer.handle, None)
        self._context.run("vkDestroyBuffer", buffer.handle, None)
        self._context.run("vkFreeMemory", buffer.memory, None)

    def holding(self, address: int, nbytes: int) -> Buffer:
        for buffer in list(self.live.values())[::-1]:
            if buffer.address <= address <= buffer.address + buffer.size - nbytes:
                return buffer
        raise ArgumentError(f"The {nbytes:,} bytes at {address:#x} are not memory of {self.adapter}.")

    def _trim(self, most_bytes: int) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            while self._released:
                buffer = self._released.pop()
                self._idle.append(buffer) if buffer.size <= most_bytes else self.destroy(buffer)
            while len(self._idle) > _MOST_IDLE_BUFFERS or sum(each.size for each in self._idle) > most_bytes:
                self.destroy(self._idle.pop(0))
        finally:
            self._lock.release()

    def _make(self, size: int, host_sees_it: bool, host: int = 0) -> Buffer:
        context, type_bits = self._context, -1
        external: Any = None
        source: Any = None
        if host:
            allowed = structures.HostPointerProperties()
            context.call("vkGetMemoryHostPointerPropertiesEXT", _HOST_ALLOCATION, host, allowed)
            type_bits, external = (
                allowed.typeBits,
                structures.ExternalBufferInfo(handleTypes=_HOST_ALLOCATION),
            )
            source = structures.HostImportInfo(handleType=_HOST_ALLOCATION, pHost=host)
        info = structures.BufferCreateInfo(pNext=external, size=size, usage=_USAGE)
        buffer = Buffer(context.create("vkCreateBuffer", info, None), 0, size, 0, host)
        try:
            needs = structures.MemoryRequirements()
            context.run("vkGetBufferMemoryRequirements", buffer.handle, needs)
            if host and needs.size > size:
                raise DriverError("The buffer is larger than the pages to import.")
            info = structures.AllocateInfo(
                pNext=structures.AllocateFlagsInfo(pNext=source, flags=_HAS_ADDRESS),
                size=needs.size,
                typeIndex=self._type_among(needs.typeBits & type_bits, host_sees_it),
            )
            buffer = buffer._replace(memory=context.create("vkAllocateMemory", info, None))
            context.call("vkBindBufferMemory", buffer.handle, buffer.memory, 0)
            if host_sees_it and not host:
                host = context.create("vkMapMemory", buffer.memory, 0, size, 0)
        except BaseException:
            self.destroy(buffer)
            raise
        address = context.run("vkGetBufferDeviceAddress", structures.BufferAddressInfo(buffer=buffer.handle))
        self.live[buffer.handle] = buffer = buffer._replace(address=address, host=host)
        return buffer

    def _type_among(self, bits: int, host_sees_it: bool) -> int:
        """Drivers list their fastest types first."""
        for wanted in (_HOST_COHERENT | _HOST_CACHED, _HOST_COHERENT) if host_sees_it else (_DEVICE_LOCAL, 0):
            for index, flags in enumerate(self._types):
                if bits >> index & 1 and flags & (wanted | _UNUSABLE) == wanted:
                    return index
        raise DriverError(f"{self.adapter} has no type of memory for this buffer.")


class Allocation:
    """Device memory that is released when this object is dropped."""

    def __init__(self, heap: Heap, nbytes: int) -> None:
        self.buffer = heap.take(nbytes)
        self.pointer, self.heap = self.buffer.address, heap

    def __del__(self) -> None:
        if hasattr(self, "heap"):
            self.heap.release(self.buffer)
