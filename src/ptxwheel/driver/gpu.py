"""One GPU's memory, modules and tensor maps."""

from collections.abc import Iterable, Sequence

from ptxwheel.driver import devices, memory
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context
from ptxwheel.driver.modules import LoadedModule, load_module
from ptxwheel.driver.tensor_map import TensorMap
from ptxwheel.hardware import Device


class Gpu:
    def __init__(self, id: int) -> None:
        self._index = id

    @property
    def id(self) -> int:
        return self._index

    @property
    def properties(self) -> Device:
        return devices.device(self.id)

    def load(self, image: bytes, options: Iterable[str] = ()) -> LoadedModule:
        return load_module(image, self.id, options)

    def allocate(self, nbytes: int, stream: int = 0) -> memory.Allocation:
        return memory.Allocation(nbytes, self.id, stream)

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None:
        memory.zero(pointer, nbytes, self.id, stream)

    def write(self, pointer: int, data: bytes) -> None:
        """Copy bytes to the GPU, after the work on the default stream."""
        in_context(self.id, call, cuda().cuMemcpyHtoD, pointer, data, len(data))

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
