"""What every device does: load code, launch it, hold memory and take arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, Self

if TYPE_CHECKING:
    from ptxwheel.devices.programs import ModuleSource, Program
    from ptxwheel.devices.views import ArrayView
    from ptxwheel.hardware import Device, DeviceId, Dimensions
    from ptxwheel.targets import Target, Version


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
    def at(self, pointer: int, sizes: tuple[int, ...] | None = None) -> bytes:
        """The 128 bytes that a kernel takes for the tensor at this address.

        `sizes` is `(*shape, *byte_strides)` of a tensor that differs in those from the map's own.
        """


class Scope(Protocol):
    """One call. Use it in a `with` block, or close it after the call's last launch."""

    @property
    def device(self) -> DeviceId: ...

    @property
    def stream(self) -> int: ...

    def __enter__(self) -> Self: ...

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None:
        """End the call. Its arrays are let go as soon as the device no longer needs them."""

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        """Describe an argument, and order the call after the work that makes it. Errors use `name`.

        `writable` says that the call writes to it, which torch's autograd is then told.
        """

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        """Contiguous memory for a result or a workspace, freed in stream order when the view is dropped."""

    def workspace(self, nbytes: int) -> int:
        """The address, a multiple of 256, of scratch memory that lasts until the scope is closed."""

    def result(self, view: ArrayView) -> object:
        """After the launches: a view from `empty` as the caller's kind of array."""


class ComputeDevice(Protocol):
    """One GPU, a GPU that is absent and can only be compiled for, or the CPU device acting as a GPU."""

    takes_host_arrays: bool
    has_clock: bool
    """Whether `cost` is a time."""
    compiles_in_parallel: bool
    """Whether several threads load modules sooner than one."""

    @property
    def place(self) -> DeviceId | None:
        """None for an absent GPU."""

    @property
    def id(self) -> DeviceId:
        """Where its calls run."""

    @property
    def arch(self) -> Target:
        """The best target that it could run. Its `format` is the kind of portable code that it takes."""

    @property
    def properties(self) -> Device: ...

    @property
    def scope(self) -> Callable[..., Scope]:
        """`scope(array, name, stream=None)` begins a call on arrays that suit this kind of device."""

    def arguments(self) -> dict[str, Any]:
        """The keywords with which `open_device` gives this device in another process."""

    def at(self, place: DeviceId | None = None) -> ComputeDevice:
        """The present device of the same kind at `place`, or else at `id`."""

    def prepared(self) -> AbstractContextManager[None]:
        """Do now what a first use would wait for. Processes that start in the block need not repeat it."""

    def driver_version(self) -> Version | None: ...

    def is_cached(self, source: ModuleSource) -> bool: ...

    def program(self, source: ModuleSource) -> Program:
        """From the cache, under a key that the device makes, or else compiled now and then cached."""

    def load(self, image: bytes, options: Iterable[str] = ()) -> LoadedCode:
        """Take a program's image, or PTX with the `ptxas` options that apply to it."""

    def allocate(self, nbytes: int, stream: int = 0) -> Memory: ...

    def zero(self, pointer: int, nbytes: int, stream: int = 0) -> None: ...

    def write(self, pointer: int, data: bytes) -> None: ...

    def read(self, pointer: int, nbytes: int) -> bytes:
        """Copy device memory to the host, after the work on the default stream."""

    def array(self, data: bytes, shape: Sequence[int], dtype: str) -> Any:
        """A new array of a kind that `scope` takes."""

    def default_stream(self) -> int:
        """The stream for a call that has no array."""

    def cost(self, enqueue: Callable[[int], None]) -> float:
        """Microseconds, or with no clock instructions, for what `enqueue` puts on the stream that it gets."""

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
