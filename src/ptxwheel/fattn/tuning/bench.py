"""Runs attention on memory of its own, with no array library, and says what the calls cost."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ptxwheel.arrays import ArrayView
from ptxwheel.devices import ComputeDevice, Dimensions
from ptxwheel.devices.views import byte_count
from ptxwheel.fattn.check.layout import contiguous_view
from ptxwheel.fattn.interface import FlashAttention
from ptxwheel.targets import parse_target


class BenchScope:
    """The scope of every call on the bench. Arrays are their own views, and memory is used again.

    Nothing is allocated in a call that has run before, so a captured graph holds only the kernels.
    """

    def __init__(self, device: ComputeDevice) -> None:
        self._compute_device, self.device, self.stream = device, device.id, 0
        self._results: dict[tuple[int, tuple[int, ...], str], ArrayView] = {}
        self._taken = 0  # by the present call, whose results may be alike in shape
        self._workspace = self.allocate((1,), "uint8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The memory outlasts each call."""
        self._taken = 0

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        view: ArrayView = array
        return view

    def result(self, view: ArrayView) -> ArrayView:
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        self._taken += 1
        if (key := (self._taken, tuple(shape), dtype)) not in self._results:
            self._results[key] = self.allocate(tuple(shape), dtype)
        return self._results[key]

    def workspace(self, nbytes: int) -> int:
        if nbytes > self._workspace.shape[0]:
            self._workspace = self.allocate((nbytes,), "uint8")
        return self._workspace.pointer

    def allocate(self, shape: tuple[int, ...], dtype: str) -> ArrayView:
        memory = self._compute_device.allocate(byte_count(shape, dtype))
        return contiguous_view(shape, dtype, memory.pointer)._replace(owner=memory)

    def clear(self) -> None:
        """So that the next call cannot pass by leaving an earlier one's results where they are."""
        for view in (self._workspace, *self._results.values()):
            self._compute_device.zero(view.pointer, byte_count(view.shape, view.dtype))

    def drop_results(self) -> None:
        """Results that are still in use keep their memory, and are no longer cleared or reused."""
        self._results.clear()


class Bench:
    """`fattn` is a twin of the user's kernel that ignores tuning tables and runs in `scope`."""

    def __init__(self, kernel: FlashAttention) -> None:
        self.device = kernel.compute_device
        self.is_timed = self.device.has_clock
        self.unit = "µs" if self.is_timed else "instructions"
        self.scope = BenchScope(self.device)
        self.fattn = FlashAttention(kernel.bundle, kernel.arch, kernel.device, parse_target(kernel.target))
        self.fattn.compute_device = self.device
        self.fattn.planner = kernel.planner.untuned()
        self.fattn.scope_for = lambda *_: self.scope

    def upload(self, values: Any, dtype: str | None = None) -> ArrayView:
        """`values` is a NumPy array. `dtype` names a type whose bits it holds."""
        view = self.scope.allocate(values.shape, dtype or values.dtype.name)
        self.device.write(view.pointer, values.tobytes())
        return view

    def take(self, view: ArrayView) -> Any:
        """Read a result as float32."""
        data = self.device.read(view.pointer, byte_count(view.shape, view.dtype))
        if view.dtype == "bfloat16":
            return (
                (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(view.shape)
            )
        return np.frombuffer(data, view.dtype).astype(np.float32).reshape(view.shape)

    def cost(self, calls: Sequence[Callable[[], object]], grid: Dimensions) -> float:
        """The mean cost of the calls, in `unit`. The first of them must have run already, with this grid."""
        measured = calls if self.is_timed else calls[:1]

        def enqueue(stream: int) -> None:
            self.scope.stream = stream
            try:
                for call in measured:
                    call()
            finally:
                self.scope.stream = 0

        total = self.device.cost(enqueue)
        if self.is_timed:
            return total / len(calls)
        # With no clock, the cost is the instructions of each busy multiprocessor.
        return total / min(math.prod(grid), self.device.properties.multiprocessors)


def as_bits(values: Any, dtype: str) -> Any:
    """A float32 NumPy array as an array with the bits of a float type. bfloat16 is cut, not rounded."""
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else values.astype(dtype)
