"""NumPy arrays and CPU torch tensors, for kernels on the CPU device."""

from collections.abc import Sequence
from typing import Any, Self

from ptxwheel.cpu.memory import Allocation, Grant, region_of
from ptxwheel.devices.host_arrays import describe, new_array
from ptxwheel.devices.views import ArrayView, byte_count, is_host_array
from ptxwheel.hardware import CPU, DeviceId

_WHERE = "the CPU device"


class HostScope:
    """One call on the CPU device. Its kernels may touch the arrays that it has viewed or made."""

    device: DeviceId = CPU
    stream = 0  # a launch has finished when it returns

    def __init__(self, array: object, name: str, stream: object = None) -> None:
        if not is_host_array(array):
            describe(array, name, _WHERE)
        self._first: Any = array
        self._grant = Grant()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._grant.close()
        self._first = None

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        host = describe(array, name, _WHERE, writable)
        view = host.view
        region = region_of(view.pointer, view.shape, host.byte_strides, host.item_size, host.may_write, name)
        self._grant.add(region, array)
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        """Full of NaN, so that a kernel that relies on new memory gives a result that shows it."""
        name = f"a new array of {list(shape)} {dtype}"
        view = describe(array := new_array(self._first, shape, dtype), name, _WHERE).view
        self._grant.add_undefined(view.pointer, byte_count(shape, dtype), name, array)
        return view

    def workspace(self, nbytes: int) -> int:
        memory = Allocation(nbytes, "the workspace")
        self._grant.keep(memory)
        return memory.pointer

    def result(self, view: ArrayView) -> object:
        return view.owner
