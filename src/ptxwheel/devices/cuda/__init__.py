"""NVIDIA's GPUs: `ptxwheel.driver` talks to them, and this gives them loading, a cache key and arrays."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Self

from ptxwheel import driver
from ptxwheel.devices.cuda.loading import Load
from ptxwheel.devices.programs import ModuleSource, Program
from ptxwheel.devices.views import ArrayView, contiguous_strides, stream_handle
from ptxwheel.errors import ArgumentError
from ptxwheel.hardware import Device, DeviceId, nominal_device
from ptxwheel.targets import Target, Version

if TYPE_CHECKING:
    from ptxwheel.devices.interface import Scope


class CudaDevice(driver.Gpu):
    """With no `place` it stands for an absent GPU: it compiles for `arch`, and runs on the current GPU."""

    takes_host_arrays = False
    has_clock = True
    compiles_in_parallel = True

    def __init__(self, place: int | None, arch: Target) -> None:
        self.place, self.arch = place, arch

    @classmethod
    def present(cls, index: int | None = None) -> Self:
        """That GPU, or the current one. Raises NoDeviceError."""
        gpu = driver.device(driver.current_device() if index is None else index)
        return cls(gpu.index, gpu.arch)

    @classmethod
    def all_present(cls) -> list[Self]:
        return [cls.present(index) for index in range(max(driver.device_count(), 1))]

    def __str__(self) -> str:
        return self.arch.sm if self.place is None else f"device {self.place}"

    @property
    def id(self) -> int:
        return driver.current_device() if self.place is None else self.place

    @property
    def properties(self) -> Device:
        return nominal_device(self.arch) if self.place is None else driver.device(self.place)

    def arguments(self) -> dict[str, object]:
        return {"arch": str(self.arch)} if self.place is None else {"device": self.place}

    def at(self, place: DeviceId | None = None) -> Self:
        if isinstance(place, str):
            raise ArgumentError(f"This was not loaded for device {place!r}: use `kernel.on(device)`.")
        return self.present(self.place if place is None else place)

    def is_cached(self, source: ModuleSource) -> bool:
        return Load(source, self).is_cached()

    def program(self, source: ModuleSource) -> Program:
        return Load(source, self).run()

    @functools.cached_property
    def scope(self) -> Callable[..., Scope]:
        from ptxwheel.devices.cuda.scopes import gpu_scope_for  # loading alone needs no array library

        return gpu_scope_for

    def default_stream(self) -> int:
        """The current stream of torch or CuPy, if either is in use."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch is not None and torch.cuda.is_initialized():
            return stream_handle(torch.cuda.current_stream(self.id))
        return 0 if cupy is None else stream_handle(cupy.cuda.get_current_stream(self.id))

    def array(self, data: bytes, shape: Sequence[int], dtype: str) -> object:
        from ptxwheel.devices.cuda.device_array import DeviceArray

        memory = self.allocate(len(data))
        self.write(memory.pointer, data)
        view = ArrayView(memory.pointer, tuple(shape), contiguous_strides(shape), dtype, self.id, memory)
        return DeviceArray(view, 0)

    def cost(self, enqueue: Callable[[int], None]) -> float:
        from ptxwheel.driver import timing

        return timing.seconds_on_gpu(self.id, enqueue) * 1e6

    def driver_version(self) -> Version:
        return driver.version()

    def prepared(self) -> AbstractContextManager[None]:
        return nullcontext()
