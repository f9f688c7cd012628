"""One GPU's memory, modules and tensor maps."""

from collections.abc import Iterable, Sequence

from ptxwheel import driver  # which imports its parts as they are used
from ptxwheel.hardware import Device


class Gpu:
    def __init__(self, id: int) -> None:
        self._index = id

    @property
    def id(self) -> int:
        return self._index

    @property
    def properties(self) -> Device:
        return driver.device(self.id)

    def load(self, image: bytes, options: Iterable[str] = ()) -> "driver.LoadedModule":
        return driver.load_module(image, self.id, options)

    def allocate(self, nbytes: int, stream: int = 0) -> "driver.Allocation":
        return driver.Allocation(nbytes, self.id, stream)

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None:
        driver.zero(pointer, nbytes, self.id, stream)

    def write(self, pointer: int, data: bytes) -> None:
        """Copy bytes to the GPU, after the work on the default stream."""
        from ptxwheel.driver import memory

        memory.write(pointer, data, self.id)

    def read(self, pointer: int, nbytes: int) -> bytes:
        return driver.read(pointer, nbytes, self.id)

    def tensor_map(
        self,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        *,
        dtype: str = "float16",
        swizzle: int = 128,
    ) -> "driver.TensorMap":
        return driver.TensorMap(self.id, shape, byte_strides, box, dtype=dtype, swizzle=swizzle)
