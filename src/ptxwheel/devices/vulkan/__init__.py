"""Vulkan's devices: `ptxwheel.vulkan` talks to them, and this gives them loading, a cache key and arrays."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from ptxwheel import environment
from ptxwheel.devices import host_arrays
from ptxwheel.devices.programs import ModuleSource, Program
from ptxwheel.devices.views import ITEM_SIZES
from ptxwheel.devices.vulkan.device_array import VulkanArray, new_view
from ptxwheel.devices.vulkan.loading import LoadedShader, Loader
from ptxwheel.devices.vulkan.scope import VulkanScope
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.hardware import Device, DeviceId, is_vulkan
from ptxwheel.targets import VULKAN
from ptxwheel.vulkan import adapters, api
from ptxwheel.vulkan.batch import Streams
from ptxwheel.vulkan.context import Context
from ptxwheel.vulkan.memory import Allocation, Heap

__all__ = ["VulkanArray", "VulkanDevice", "asarray"]

_TIMINGS = 3
_USUAL_L2_BYTES = {True: 32 << 20, False: 2 << 20}  # on a card, and elsewhere; Vulkan does not say
_opened: dict[adapters.Adapter, "VulkanDevice"] = {}


class VulkanDevice:
    arch = VULKAN
    takes_host_arrays = True
    has_clock = True
    compiles_in_parallel = True

    def __init__(self, adapter: adapters.Adapter) -> None:
        self.adapter, context = adapter, Context(adapter)
        self.id: DeviceId
        self.id = self.place = f"vulkan:{adapter.index}"
        self.heap = Heap(context)
        self.streams = Streams(context, self.heap)
        self._loader = Loader(context, self.streams, self.place)
        self.scope = functools.partial(VulkanScope, self.heap, self.streams, self.place)
        shared, l2 = adapter.shared_bytes, _USUAL_L2_BYTES[adapter.kind == adapters.DISCRETE]
        self.properties = Device(-1, adapter.name, VULKAN, adapter.multiprocessors, shared, shared, l2)

    @staticmethod
    def named(name: object) -> "VulkanDevice":
        """As for `asarray`. Raises NoDeviceError."""
        if name is None:
            name = chosen if is_vulkan(chosen := environment.DEVICE.read()) else "vulkan"
        if not is_vulkan(name):
            raise ArgumentError(f'device must be "vulkan" or a name like "vulkan:0", not {name!r}.')
        _, colon, number = str(name).partition(":")
        with api.opening:
            adapter = adapters.choose(adapters.all_adapters(), int(number) if colon else None)
            if adapter not in _opened:
                _opened[adapter] = VulkanDevice(adapter)
            return _opened[adapter]

    def __str__(self) -> str:
        return str(self.adapter)

    def arguments(self) -> dict[str, object]:
        return {"device": self.id}

    def at(self, place: DeviceId | None = None) -> "VulkanDevice":
        if place not in (None, self.id):
            raise ArgumentError(f"This was not loaded for device {place!r}: use `kernel.on(device)`.")
        return self

    def prepared(self) -> AbstractContextManager[None]:
        return nullcontext()

    def driver_version(self) -> tuple[int, int]:
        return self.adapter.version

    def is_cached(self, source: ModuleSource) -> bool:
        return self._loader.is_cached(source)

    def program(self, source: ModuleSource) -> Program:
        return self._loader.program(source)

    def load(self, image: bytes, options: Iterable[str] = ()) -> LoadedShader:
        return self._loader.load(image)

    def allocate(self, nbytes: int, stream: int = 0) -> Allocation:
        return Allocation(self.heap, nbytes)

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None:
        self.write(pointer, bytes(nbytes), stream)

    def write(self, pointer: int, data: bytes, stream: int = 0) -> None:
        buffer = self.heap.holding(pointer, len(data))
        with self.streams.batch(stream) as batch:
            batch.scatter(buffer, [pointer - buffer.address], data, len(data))
            batch.has_work = True

    def read(self, pointer: int, nbytes: int) -> bytes:
        buffer = self.heap.holding(pointer, nbytes)
        with self.streams.batch() as batch:
            host = batch.download(buffer, pointer - buffer.address, nbytes)
            batch.run()
            return bytes((ctypes.c_char * nbytes).from_address(host))

    def array(self, data: bytes, shape: Sequence[int], dtype: str) -> VulkanArray:
        array = self.empty(shape, dtype)
        self.write(array.view.pointer, data)
        return array

    def empty(self, shape: Sequence[int], dtype: str) -> VulkanArray:
        return VulkanArray(new_view(self.heap, shape, dtype), self.streams)

    def default_stream(self) -> int:
        return 0

    def cost(self, enqueue: Callable[[int], None]) -> float:
        """The time from submitting the work to its end. Work that it submits itself counts too."""
        least = math.inf
        for _ in range(_TIMINGS):
            stream, batch = self.streams.open()
            try:
                before = batch.seconds_on_device
                enqueue(stream)
                batch.run()
                least = min(least, batch.seconds_on_device - before)
            finally:
                self.streams.close(stream)
        return least * 1e6

    def tensor_map(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("Vulkan has no tensor maps: TMA is an extension of the devices that run PTX.")


def asarray(array: Any, device: object = None) -> VulkanArray:
    """Copy a NumPy array or a CPU torch tensor to a Vulkan device, to stay there.

    `device` is "vulkan" or "vulkan:N". The default is the one in `PTXWHEEL_DEVICE`, or else the best GPU.
    """
    if isinstance(array, VulkanArray):
        if device is None or VulkanDevice.named(device).id == array.device:
            return array
        array = array.__array__()
    view = host_arrays.describe(array, "array", "Vulkan").view
    if view.dtype not in ITEM_SIZES:
        raise ArgumentTypeError(
            f"array is {view.dtype}, and must be one of {', '.join(ITEM_SIZES)}: cast it."
        )
    result = VulkanDevice.named(device).empty(view.shape, view.dtype)
    result[...] = array
    return result


asarray.__module__ = "ptxwheel.vulkan"  # pickles name it, and outlive any layout of ours
