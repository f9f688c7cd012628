"""Runs attention on memory of its own, with no array library, and says what the calls cost."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ptxwheel import cpu
from ptxwheel.arrays import ArrayView
from ptxwheel.arrays.view import byte_count
from ptxwheel.devices import CPU, ComputeDevice
from ptxwheel.driver import timing
from ptxwheel.fattn.check.layout import contiguous_view
from ptxwheel.fattn.interface import FlashAttention
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.targets import parse_target


class BenchScope:
    """The scope of every call on the bench. Arrays are their own views, and memory is used again.

    Nothing is allocated in a call that has run before, so a captured graph holds only the kernels.
    """

    def __init__(self, device: ComputeDevice) -> None:
        self._compute_device, self.device, self.stream = device, device.id, 0
        self._results: dict[tuple[tuple[int, ...], str], ArrayView] = {}
        self._workspace = self.allocate((1,), "uint8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The memory outlasts each call."""

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        view: ArrayView = array
        return view

    def result(self, view: ArrayView) -> ArrayView:
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        if (tuple(shape), dtype) not in self._results:
            self._results[tuple(shape), dtype] = self.allocate(tuple(shape), dtype)
        return self._results[tuple(shape), dtype]

    def workspace(self, nbytes: int) -> int:
        if nbytes > self._workspace.shape[0]:
            self._workspace = self.allocate((nbytes,), "uint8")
        return self._workspace.pointer

    def allocate(self, shape: tuple[int, ...], dtype: str) -> ArrayView:
        memory = self._compute_device.allocate(byte_count(shape, dtype))
        return contiguous_view(shape, dtype, memory.pointer)._replace(owner=memory)

    def drop_results(self) -> None:
        self._results.clear()


class Bench:
    """`fattn` is a twin of the user's kernel that ignores tuning tables and runs in `scope`."""

    def __init__(self, kernel: FlashAttention) -> None:
        self._device = kernel.compute_device
        self.on_gpu = self._device.id != CPU
        self.unit = "µs" if self.on_gpu else "instructions"
        self.scope = BenchScope(self._device)
        self.fattn = FlashAttention(kernel.bundle, kernel.arch, kernel.device, parse_target(kernel.target))
        self.fattn.compute_device = self._device
        self.fattn.planner = Planner(kernel.planner.exports, kernel.properties)
        self.fattn.scope_for = lambda *_: self.scope

    def write(self, pointer: int, data: bytes) -> None:
        if self._device.id == CPU:
            ctypes.memmove(pointer, data, len(data))
        else:
            timing.write(pointer, data, self._device.id)

    def upload(self, values: Any, dtype: str | None = None) -> ArrayView:
        """`values` is a NumPy array. `dtype` names a type whose bits it holds."""
        view = self.scope.allocate(values.shape, dtype or values.dtype.name)
        self.write(view.pointer, values.tobytes())
        return view

    def take(self, view: ArrayView) -> Any:
        """Read a result as float32, and clear it so that the next call cannot pass by leaving it there."""
        size = byte_count(view.shape, view.dtype)
        data = self._device.read(view.pointer, size)
        self._device.zero(view.pointer, size)
        if view.dtype == "bfloat16":
            return (
                (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(view.shape)
            )
        return np.frombuffer(data, view.dtype).astype(np.float32).reshape(view.shape)

    def cost(self, calls: Sequence[Callable[[], object]]) -> float:
        """The mean cost of the calls, in `unit`. The first of them must have run already."""
        if self._device.id == CPU:
            return self._count(calls[0])

        def enqueue(stream: int) -> None:
            self.scope.stream = stream
            try:
                for call in calls:
                    call()
            finally:
                self.scope.stream = 0

        return timing.seconds_on_gpu(self._device.id, enqueue) / len(calls) * 1e6

    def _count(self, call: Callable[[], object]) -> float:
        """The CPU device has no clock, so the cost is the instructions of each busy multiprocessor."""
        with cpu.counting() as counts:
            call()
        grid = self.fattn.plans[-1].grid
        busy = min(grid[0] * grid[1], self._device.properties.multiprocessors)
        return (counts.instructions + counts.bank_conflicts) / busy


def as_bits(values: Any, dtype: str) -> Any:
    """A float32 NumPy array as an array with the bits of a float type. bfloat16 is cut, not rounded."""
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else values.astype(dtype)
