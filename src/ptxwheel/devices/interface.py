"""The few things that a device must do: load code, launch it, hold memory and describe tensors."""

from collections.abc import Iterable, Sequence
from typing import Final, Literal, Protocol

from ptxwheel.devices.properties import Device

CPU: Final = "cpu"
DeviceId = int | Literal["cpu"]
"""A GPU's index, or "cpu"."""

Dimensions = tuple[int, int, int]


class Launchable(Protocol):
    def launch(
        self,
        parameters: bytes,
        grid: Dimensions,
        block: Dimensions,
        shared: int,
        stream: int,
        cooperative: bool = False,
        cluster: Dimensions | None = None,
        dependent: bool = False,
    ) -> None:
        """Run the kernel with a packed parameter block, after the work that is already on `stream`.

        `cluster` groups that many blocks. `dependent` lets the kernel start before the previous one has
        ended, which it waits for with `griddepcontrol.wait`; a device may always start it later.
        """

    def resident_blocks(self, threads: int, shared: int) -> int:
        """How many such blocks one multiprocessor holds at once; 0 if it cannot hold one."""


class LoadedCode(Protocol):
    """A module on one device."""

    @property
    def device(self) -> DeviceId: ...

    def entry(self, symbol: str, offsets: Sequence[int], size: int) -> Launchable:
        """The kernel `symbol`, whose parameters lie at `offsets` in a block of `size` bytes."""

    def write(self, symbol: str, data: bytes, stream: int) -> None:
        """Set a variable of the module."""


class Memory(Protocol):
    """Device memory that is freed when this object is dropped."""

    pointer: int


class TensorDescriptor(Protocol):
    def at(self, pointer: int) -> bytes:
        """The 128 bytes that a kernel takes for the tensor at this address."""


class ComputeDevice(Protocol):
    """One GPU, or the CPU device acting as one."""

    def __hash__(self) -> int: ...

    @property
    def id(self) -> DeviceId: ...

    @property
    def properties(self) -> Device: ...

    def load(self, image: bytes, options: Iterable[str] = ()) -> LoadedCode:
        """Take an assembler's output, or PTX with the `ptxas` options that apply to it."""

    def allocate(self, nbytes: int, stream: int = 0) -> Memory: ...

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None: ...

    def read(self, pointer: int, nbytes: int) -> bytes:
        """Copy device memory to the host, after the work on the default stream."""

    def tensor_map(
        self,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        *,
        dtype: str = "float16",
        swizzle: int = 128,
    ) -> TensorDescriptor:
        """Describe a tiled tensor for TMA, innermost dimension first. `swizzle` is 0, 32, 64 or 128 bytes."""
