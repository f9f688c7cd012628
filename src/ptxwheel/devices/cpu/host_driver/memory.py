"""The emulated driver's memory. It is the host's, and each copy is checked as a kernel's access is."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from ptxwheel.cpu.memory import Allocation, Grant, Region, granted, require_granted
from ptxwheel.devices.cpu.host_driver.callers import grant_callers_arrays
from ptxwheel.devices.cpu.host_driver.handles import Handles, has_no_effect, require, takes
from ptxwheel.devices.cpu.host_driver.streams import Streams
from ptxwheel.devices.host_code import Status, put

_HOST, _DEVICE = 1, 2  # CUmemorytype
_POOL = 0x200
_PITCH = 512
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 20, 1 << 47
# CUDA_MEMCPY2D: two sides, as `_side` takes them, and then the width and the height.
_ROWS = struct.Struct("NNiPQPN NNiPQPN NN")


class _Block(NamedTuple):
    owner: Allocation | Grant
    nbytes: int
    kind: int
    is_managed: bool = False


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Memory:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._blocks: dict[int, _Block] = {}
        self._grants: Handles[Grant] = Handles("grant")

    def allow(self, pointer: int, nbytes: int, name: str) -> int:
        return self._grants.add(_grant(pointer, nbytes, name))

    def revoke(self, token: int) -> None:
        self._grants[token].close()
        self._grants.remove(token)

    def free_all(self) -> None:
        self._blocks.clear()

    @contextmanager
    def reaching(self, words: Iterable[int]) -> Iterator[None]:
        """Allow the arrays that Python's caller passed as bare addresses, which are among `words`."""
        regions = granted()[0]
        unknown = {
            word
            for word in words
            if _LOWEST_ADDRESS <= word < _HIGHEST_ADDRESS
            and not any(each.begin <= word <= each.end for each in regions)
        }
        with closing(Grant()) as grant:
            grant_callers_arrays(grant, unknown)
            yield

    def _allocate(self, result: int, nbytes: int, name: str, kind: int, is_managed: bool = False) -> None:
        require(nbytes, "the size is 0")
        require(nbytes <= self._available(), f"{nbytes} bytes are too many", Status.OUT_OF_MEMORY)
        block = Allocation(nbytes, f"memory from {name}")
        self._blocks[block.pointer] = _Block(block, nbytes, kind, is_managed)
        put(result, block.pointer, 8)

    def _available(self) -> int:
        return host_bytes() - sum(each.nbytes for each in list(self._blocks.values()))

    def _free(self, pointer: int, kind: int) -> None:
        block = self._blocks.get(pointer)
        require(
            block and block.kind == kind and isinstance(block.owner, Allocation), "it was not allocated so"
        )
        del self._blocks[pointer]

    def _check(self, pointer: int, nbytes: int, kind: int | None, *, writable: bool) -> None:
        """Memory of no stated kind is the device's if it starts there."""
        if kind is None and any(each.begin <= pointer < each.end for each in granted()[0]):
            kind = _DEVICE
        if kind == _DEVICE:
            with self.reaching([pointer]):
                require_granted(pointer, nbytes, writable=writable)
        require(pointer or not nbytes, "the address is null")

    def _copy(
        self, to: int, source: int, nbytes: int, kinds: tuple[int | None, int | None], stream: int
    ) -> None:
        def work() -> None:
            self._check(to, nbytes, kinds[0], writable=True)
            self._check(source, nbytes, kinds[1], writable=False)
            ctypes.memmove(to, source, nbytes)

        self._streams.enqueue(stream, work)

    def _copy_and_wait(self, to: int, source: int, nbytes: int, kinds: tuple[int | None, int | None]) -> None:
        self._copy(to, source, nbytes, kinds, 0)
        self._streams.report_fault()

    cuMemAdvise = cuMemPrefetchAsync = cuMemPoolSetAttribute = cuMemPoolTrimTo = has_no_effect
    cuMemPoolDestroy = has_no_effect

    @takes("pp")
    def cuMemAlloc(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, "cudaMalloc", _DEVICE)

    cuMemAllocAsync = cuMemAllocFromPoolAsync = cuMemAlloc

    @takes("pp")
    def cuMemAllocManaged(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, "cudaMallocManaged", _DEVICE, is_managed=True)

    @takes("pppp")
    def cuMemAllocPitch(self, result: int, pitch: int, width: int, height: int) -> None:
        put(pitch, padded := -(-width // _PITCH) * _PITCH, 8)
        self._allocate(result, padded * height, "cudaMallocPitch", _DEVICE)

    @takes("pp")
    def cuMemHostAlloc(self, result: int, nbytes: int) -> None:
        self._allocate(result, nbytes, "cudaMallocHost", _HOST)

    cuMemAllocHost = cuMemHostAlloc

    @takes("p")
    def cuMemFree(self, pointer: int) -> None:
        self._free(pointer, _DEVICE)

    @takes("pp")
    def cuMemFreeAsync(self, pointer: int, stream: int) -> None:
        if not self._streams.is_capturing(stream):  # a graph uses its memory again at each launch
            self._free(pointer, _DEVICE)

    @takes("p")
    def cuMemFreeHost(self, pointer: int) -> None:
        self._free(pointer, _HOST)

    @takes("pp")
    def cuMemHostRegister(self, pointer: int, nbytes: int) -> None:
        require(pointer and nbytes, "the range is empty")
        require(pointer not in self._blocks, "it is registered", Status.HOST_MEMORY_ALREADY_REGISTERED)
        self._blocks[pointer] = _Block(_grant(pointer, nbytes, "memory of cudaHostRegister"), nbytes, _HOST)

    @takes("p")
    def cuMemHostUnregister(self, pointer: int) -> None:
        block = self._blocks.get(pointer)
        require(block and isinstance(block.owner, Grant), "it is not", Status.HOST_MEMORY_NOT_REGISTERED)
        del self._blocks[pointer]

    @takes("pp")
    def cuMemHostGetDevicePointer(self, result: int, pointer: int) -> None:
        require(self._block_at(pointer), "the memory is not pinned")
        put(result, pointer, 8)

    @takes("pp")
    def cuMemGetInfo(self, available: int, total: int) -> None:
        put(available, self._available(), 8)
        put(total, host_bytes(), 8)

    @takes("p")
    def cuMemPoolCreate(self, pool: int) -> None:
        put(pool, _POOL, 8)

    cuDeviceGetDefaultMemPool = cuDeviceGetMemPool = cuMemPoolCreate

    def _block_at(self, pointer: int) -> _Block | None:
        blocks = list(self._blocks.items())
        return next((block for start, block in blocks if start <= pointer < start + block.nbytes), None)

    @takes("uppp")
    def cuPointerGetAttributes(self, count: int, attributes: int, places: int, pointer: int) -> None:
        block = self._block_at(pointer)
        is_granted = any(each.begin <= pointer < each.end for each in granted()[0])
        kind, is_managed = (block.kind, block.is_managed) if block else (_DEVICE * is_granted, False)
        on_host = kind == _HOST or is_managed
        # By CUpointer_attribute: the kind, the device's and the host's address, managed, and the device.
        answers = {
            2: (kind, 4),
            3: (pointer * bool(kind), 8),
            4: (pointer * on_host, 8),
            8: (is_managed, 4),
            9: (0, 4),
        }
        wanted = (ctypes.c_int * count).from_address(attributes)
        for attribute, place in zip(wanted, (ctypes.c_size_t * count).from_address(places), strict=True):
            require(
                attribute in answers, f"a pointer has no attribute {attribute} here", Status.NOT_SUPPORTED
            )
            put(place, *answers[attribute])

    @takes("ppp")
    def cuMemcpy(self, to: int, source: int, nbytes: int) -> None:
        self._copy_and_wait(to, source, nbytes, (None, None))

    @takes("ppp")
    def cuMemcpyHtoD(self, to: int, source: int, nbytes: int) -> None:
        self._copy_and_wait(to, source, nbytes, (_DEVICE, None))

    @takes("ppp")
    def cuMemcpyDtoH(self, to: int, source: int, nbytes: int) -> None:
        self._copy_and_wait(to, source, nbytes, (None, _DEVICE))

    @takes("ppp")
    def cuMemcpyDtoD(self, to: int, source: int, nbytes: int) -> None:
        self._copy_and_wait(to, source, nbytes, (_DEVICE, _DEVICE))

    @takes("pppp")
    def cuMemcpyAsync(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._copy(to, source, nbytes, (None, None), stream)

    @takes("pppp")
    def cuMemcpyHtoDAsync(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._copy(to, source, nbytes, (_DEVICE, None), stream)

    @takes("pppp")
    def cuMemcpyDtoHAsync(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._copy(to, source, nbytes, (None, _DEVICE), stream)

    @takes("pppp")
    def cuMemcpyDtoDAsync(self, to: int, source: int, nbytes: int, stream: int) -> None:
        self._copy(to, source, nbytes, (_DEVICE, _DEVICE), stream)

    @takes("ppppp")
    def cuMemcpyPeer(self, to: int, to_context: int, source: int, context: int, nbytes: int) -> None:
        self.cuMemcpyDtoD(to, source, nbytes)

    @takes("pppppp")
    def cuMemcpyPeerAsync(
        self, to: int, to_context: int, source: int, _: int, nbytes: int, stream: int
    ) -> None:
        self.cuMemcpyDtoDAsync(to, source, nbytes, stream)

    @takes("p")
    def cuMemcpy2D(self, rows: int) -> None:
        self.cuMemcpy2DAsync(rows, 0)
        self._streams.report_fault()

    cuMemcpy2DUnaligned = cuMemcpy2D

    @takes("pp")
    def cuMemcpy2DAsync(self, rows: int, stream: int) -> None:
        *sides, width, height = _ROWS.unpack(ctypes.string_at(rows, _ROWS.size))
        (source, source_pitch, source_kind), (to, pitch, kind) = _side(*sides[:7]), _side(*sides[7:])

        def work() -> None:
            self._check(to, (height - 1) * pitch + width, kind, writable=True)
            self._check(source, (height - 1) * source_pitch + width, source_kind, writable=False)
            for row in range(height):
                ctypes.memmove(to + row * pitch, source + row * source_pitch, width)

        if width and height:
            self._streams.enqueue(stream, work)

    @takes("pup")
    def cuMemsetD8(self, to: int, value: int, nbytes: int) -> None:
        self.cuMemsetD2D8Async(to, 0, value, nbytes, 1, 0)

    @takes("pupp")
    def cuMemsetD8Async(self, to: int, value: int, nbytes: int, stream: int) -> None:
        self.cuMemsetD2D8Async(to, 0, value, nbytes, 1, stream)

    @takes("ppupp")
    def cuMemsetD2D8(self, to: int, pitch: int, value: int, width: int, height: int) -> None:
        self.cuMemsetD2D8Async(to, pitch, value, width, height, 0)

    @takes("ppuppp")
    def cuMemsetD2D8Async(
        self, to: int, pitch: int, value: int, width: int, height: int, stream: int
    ) -> None:
        def work() -> None:
            self._check(to, (height - 1) * pitch + width, _DEVICE, writable=True)
            for row in range(height):
                ctypes.memset(to + row * pitch, value & 0xFF, width)

        if width and height:
            self._streams.enqueue(stream, work)


def _grant(pointer: int, nbytes: int, name: str) -> Grant:
    grant = Grant()
    grant.add(Region(pointer, pointer + nbytes, True, name), None)
    return grant


def _side(
    x: int, y: int, kind: int, host: int, device: int, array: int, pitch: int
) -> tuple[int, int, int | None]:
    require(not array or kind != 3, "the CPU device has no CUDA arrays", Status.NOT_SUPPORTED)
    return (host if kind == _HOST else device) + y * pitch + x, pitch, _DEVICE if kind == _DEVICE else None
