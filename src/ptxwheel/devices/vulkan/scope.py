"""One call on a Vulkan device. Host arrays are imported where the driver can, and otherwise copied."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ptxwheel.devices import host_arrays
from ptxwheel.devices.host_arrays import HostArray
from ptxwheel.devices.torch_tensors import is_tensor
from ptxwheel.devices.views import ArrayView
from ptxwheel.devices.vulkan.device_array import VulkanArray, new_view
from ptxwheel.errors import ArgumentError
from ptxwheel.extents import extent, runs
from ptxwheel.vulkan.adapters import DISCRETE
from ptxwheel.vulkan.batch import Streams
from ptxwheel.vulkan.memory import Allocation, Buffer, Heap

_ALIGNMENT = 64  # of a buffer, at the least

# A view brings its whole allocation along, unless that is larger than this and mostly something else.
_LARGEST_ALLOCATION = 256 << 20


class _Region(NamedTuple):
    """Host memory as the device sees it. Views of one allocation share one, and so alias as on the host."""

    begin: int
    end: int
    buffer: Buffer
    shift: int  # from a host address to an offset in the buffer
    names: list[str]
    written: list[HostArray]
    copied: list[tuple[int, int]]


class VulkanScope:
    """Its work runs when it is closed. With `trusts_writable`, no other view is copied back to the host."""

    def __init__(
        self,
        heap: Heap,
        streams: Streams,
        device: str,
        array: object,
        name: str,
        stream: object = None,
        trusts_writable: bool = False,
    ) -> None:
        self._heap, self._streams, self._trusts_writable = heap, streams, trusts_writable
        self._first: Any = array
        self._regions: list[_Region] = []
        self._held: list[object] = []
        self._copies_back = False
        self.device = device
        self.stream, self._batch = streams.open(stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self.stream:
            return
        try:
            if self._batch.has_work:
                self._run_and_copy_back()
        finally:
            if self._copies_back:
                self._streams.copying_back.release()
            self._streams.close(self.stream)
            self.stream, self._first, self._regions, self._held = 0, None, [], []

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        self._held.append(array)
        if isinstance(array, VulkanArray):
            if array.device != self.device:
                raise ArgumentError(
                    f"{name} is on {array.device}, and the kernel on {self.device}: "
                    f"move it with ptxwheel.vulkan.asarray, or use kernel.on({array.device!r})."
                )
            return array.view
        host = host_arrays.describe(array, name, "Vulkan", writable)
        return self._map(host, name, writable or (host.may_write and not self._trusts_writable), is_new=False)

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        if isinstance(self._first, VulkanArray):
            self._held.append(view := new_view(self._heap, shape, dtype))
            return view
        array = host_arrays.new_array(self._first, shape, dtype)
        self._held.append(array)
        return self._map(host_arrays.describe(array, "a result", "Vulkan"), "a result", True, is_new=True)

    def workspace(self, nbytes: int) -> int:
        address = self._batch.scratch(nbytes + 256).address
        return address + -address % 256

    def result(self, view: ArrayView) -> object:
        return VulkanArray(view, self._streams) if isinstance(view.owner, Allocation) else view.owner

    def _map(self, host: HostArray, name: str, is_written: bool, is_new: bool) -> ArrayView:
        view = host.view
        begin, end = extent(view.pointer, view.shape, host.byte_strides, host.item_size)
        if begin == end:
            return view._replace(pointer=self.workspace(0))  # an address of 0 would mean an absent array
        region = next((each for each in self._regions if each.begin <= begin and end <= each.end), None)
        if region is None:
            around = _allocation_around(view.owner, begin, end, self._heap.adapter.largest_allocation)
            region = self._new_region(*around, host.may_write)
        for other in self._regions:
            touches = other is not region and other.begin < end and begin < other.end
            if touches and (is_written or other.written):
                raise ArgumentError(
                    f"{name} and {other.names[0]} lie in the same memory, which is written and is too large "
                    "to take whole: copy one, or keep it on the device with ptxwheel.vulkan.asarray."
                )
        region.names.append(name)
        if is_written:
            region.written.append(host)
            if not (region.buffer.host or is_new or self._copies_back):
                self._streams.copying_back.acquire()
                self._copies_back = True
                for each in self._regions:
                    each.copied.clear()  # they may be out of date by now
        if not (region.buffer.host or is_new or any(a <= begin and end <= b for a, b in region.copied)):
            if self._batch.has_work and any(each is not host for each in region.written):
                self._run_and_copy_back()  # or else this copy would undo what a launch wrote
            self._batch.upload(region.buffer, begin + region.shift, begin, end - begin, host.may_write)
            region.copied.append((begin, end))
        return view._replace(pointer=region.buffer.address + view.pointer + region.shift)

    def _new_region(self, begin: int, end: int, may_import: bool) -> _Region:
        # A card reads its own memory many times faster than the host's, and attention reads K and V often.
        imports = may_import and self._heap.adapter.kind != DISCRETE
        buffer = self._batch.imported(begin, end) if imports else None
        origin = buffer.host if buffer else begin - begin % _ALIGNMENT
        buffer = buffer or self._batch.scratch(end - origin)
        self._regions.append(_Region(begin, end, buffer, -origin, [], [], []))
        return self._regions[-1]

    def _run_and_copy_back(self) -> None:
        """Only an array's own elements are written, since what lies between them may be another thread's."""
        staged = []
        for region in self._regions:
            for host in () if region.buffer.host else region.written:
                begin, end = extent(host.view.pointer, host.view.shape, host.byte_strides, host.item_size)
                place = self._batch.download(region.buffer, begin + region.shift, end - begin)
                staged.append((host, place - begin))
        self._batch.run()
        for host, shift in staged:
            axes = sorted(zip(host.byte_strides, host.view.shape, strict=True), reverse=True)
            shape, strides = [size if stride else 1 for stride, size in axes], [stride for stride, _ in axes]
            starts, length = runs(host.view.pointer, shape, strides, host.item_size)
            for start in starts:
                ctypes.memmove(start, start + shift, length)


def _allocation_around(array: Any, begin: int, end: int, most_bytes: int) -> tuple[int, int]:
    if is_tensor(array):
        storage = array.untyped_storage()
        low, high = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    else:
        while isinstance(array.base, sys.modules["numpy"].ndarray):
            array = array.base
        low, high = extent(array.__array_interface__["data"][0], array.shape, array.strides, array.itemsize)
    is_small = high - low <= min(max(_LARGEST_ALLOCATION, 2 * (end - begin)), most_bytes - _ALIGNMENT)
    return (low, high) if is_small and low <= begin and end <= high else (begin, end)
