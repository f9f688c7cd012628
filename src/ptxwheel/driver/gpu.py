"""One GPU, as a `ComputeDevice`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.driver import devices, memory
from ptxwheel.driver.modules import LoadedModule, load_module
from ptxwheel.driver.tensor_map import TensorMap


class Gpu(NamedTuple):
    id: int

    @property
    def properties(self) -> Device:
        return devices.device(self.id)

    def load(self, image: bytes, options: Iterable[str] = ()) -> LoadedModule:
        return load_module(image, self.id, options)

    def allocate(self, nbytes: int, stream: int = 0) -> memory.Allocation:
        return memory.Allocation(nbytes, self.id, stream)

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None:
        memory.zero(pointer, nbytes, self.id, stream)

    def read(self, pointer: int, nbytes: int) -> bytes:
        return memory.read(pointer, nbytes, self.id)

    def tensor_map(
        self,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        *,
        dtype: str = "float16",
        swizzle: int = 128,
    ) -> TensorMap:
        return TensorMap(self.id, shape, byte_strides, box, dtype=dtype, swizzle=swizzle)
