"""The emulated driver's memory. It is the host's, and each copy is checked as a kernel's access is."""

import ctypes
import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from ptxwheel.cpu.memory import Allocation, Grant, Region, granted, note_written, require_granted
from ptxwheel.devices.cpu.host_driver.callers import grant_callers_arrays
from ptxwheel.devices.cpu.host_driver.handles import Handles, has_no_effect, require, takes
from ptxwheel.devices.cpu.host_driver.streams import Streams
from ptxwheel.devices.host_code import Contents, Status, put

_HOST, _DEVICE, _ARRAY = 1, 2, 3  # CUmemorytype
_POOL = 0x200
_PITCH = 512
_LOWEST_ADDRESS, _HIGHEST_ADDRESS = 1 << 20, 1 << 47
# CUDA_MEMCPY2D and CUDA_MEMCPY3D: the source and the destination, as `_side` takes them, and then the sizes.
_ROWS = struct.Struct("NNiPQPN NNiPQPN NN")
_BOX = struct.Struct("4NiPQP8xNN 4NiPQP8xNN 3N")


class _Side(NamedTuple):
    start: int
    pitch: int
    height: int
    kind: int | None

    def row(self, y: int, z: int) -> int:
        return self.start + (z * self.height + y) * self.pitch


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

    def allow(self, pointer: int, nbytes: int, name: str, contents: Contents) -> int:
        (grant := _grant(pointer, nbytes, name, contents)).frees_at_its_end()
        return self._grants.add(grant)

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
        block = Allocation(nbytes, f"memory from {name}", host_writes=is_managed or kind == _HOST)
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
            note_written(to, nbytes, source)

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
        source, to = (_side(*[*side[:2], 0, 0, *side[2:], 0]) for side in (sides[:7], sides[7:]))
        self._copy_box(to, source, width, height, 1, stream)

    @takes("p")
    def cuMemcpy3D(self, box: int) -> None:
        self.cuMemcpy3DAsync(box, 0)
        self._streams.report_fault()

    @takes("pp")
    def cuMemcpy3DAsync(self, box: int, stream: int) -> None:
        *sides, width, height, depth = _BOX.unpack(ctypes.string_at(box, _BOX.size))
        self._copy_box(_side(*sides[10:]), _side(*sides[:10]), width, height, depth, stream)

    def _copy_box(self, to: _Side, source: _Side, width: int, height: int, depth: int, stream: int) -> None:
        def work() -> None:
            for side in (to, source):
                nbytes = side.row(height - 1, depth - 1) + width - side.start
                self._check(side.start, nbytes, side.kind, writable=side is to)
            for z, y in itertools.product(range(depth), range(height)):
                ctypes.memmove(to.row(y, z), source.row(y, z), width)
                note_written(to.row(y, z), width, source.row(y, z))

        if width and height and depth:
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
        self.fill(to, pitch, bytes([value & 0xFF]), width, height, stream)

    def fill(self, to: int, pitch: int, element: bytes, width: int, height: int, stream: int) -> None:
        def work() -> None:
            self._check(to, (height - 1) * pitch + width * len(element), _DEVICE, writable=True)
            row = element * width
            for y in range(height):
                ctypes.memmove(to + y * pitch, row, len(row))
                note_written(to + y * pitch, len(row))

        if width and height:
            self._streams.enqueue(stream, work)


def _grant(pointer: int, nbytes: int, name: str, contents: Contents = Contents.WRITTEN) -> Grant:
    grant = Grant()
    if contents is Contents.UNDEFINED:
        grant.add_undefined(pointer, nbytes, name, None)
    else:
        is_workspace = contents is Contents.WORKSPACE
        grant.add(Region(pointer, pointer + nbytes, True, name, is_workspace=is_workspace), None)
    return grant


def _side(
    x: int, y: int, z: int, level: int, kind: int, host: int, device: int, array: int, pitch: int, height: int
) -> _Side:
    require(kind != _ARRAY, "the CPU device has no CUDA arrays", Status.NOT_SUPPORTED)
    start = (host if kind == _HOST else device) + (z * height + y) * pitch + x
    return _Side(start, pitch, height, _DEVICE if kind == _DEVICE else None)
