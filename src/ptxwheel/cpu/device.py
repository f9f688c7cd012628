"""The CPU device's memory, modules and tensor maps."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

from ptxwheel import environment
from ptxwheel.cpu import memory
from ptxwheel.cpu.tensor_map import TensorMap
from ptxwheel.hardware import CPU, Device, DeviceId, nominal_device
from ptxwheel.records import Record
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.cpu.modules import LoadedModule


class CpuDevice(Record):
    """It has no streams: each operation is complete when it returns."""

    properties: Device
    id: DeviceId = CPU

    @classmethod
    def acting_as(cls, arch: Target) -> Self:
        """With the limits of a typical GPU of that compute capability."""
        typical = nominal_device(Target(*arch.capability))
        count = environment.CPU_MULTIPROCESSORS.read() or typical.multiprocessors
        return cls(typical.replace(name=f"CPU device as {typical.arch.sm}", multiprocessors=count))

    def load(self, image: bytes, options: Iterable[str] = ()) -> "LoadedModule":
        """Takes PTX or the decoder's image. An assembler's options mean nothing here."""
        from ptxwheel.cpu.modules import LoadedModule

        return LoadedModule(image, self.properties)

    def allocate(self, nbytes: int, stream: int = 0) -> memory.Allocation:
        return memory.Allocation(nbytes)

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None:
        memory.require_granted(pointer, nbytes, writable=True)
        ctypes.memset(pointer, 0, nbytes)
        memory.note_written(pointer, nbytes)

    def write(self, pointer: int, data: bytes) -> None:
        memory.require_granted(pointer, len(data), writable=True)
        ctypes.memmove(pointer, data, len(data))
        memory.note_written(pointer, len(data))

    def read(self, pointer: int, nbytes: int) -> bytes:
        memory.require_granted(pointer, nbytes, writable=False)
        memory.require_no_garbage(pointer, nbytes)
        return ctypes.string_at(pointer, nbytes)

    def tensor_map(
        self,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        *,
        dtype: str = "float16",
        swizzle: int = 128,
    ) -> TensorMap:
        return TensorMap(shape, byte_strides, box, dtype, swizzle)
