"""One call's device and stream, and the arrays that it reads and makes."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol, Self

from ptxwheel import driver
from ptxwheel.arrays import libraries
from ptxwheel.arrays.device_array import DeviceArray
from ptxwheel.arrays.host import HostScope, is_host_array
from ptxwheel.arrays.libraries import Library, Queue
from ptxwheel.arrays.stream import stream_handle
from ptxwheel.arrays.torch_tensors import Torch
from ptxwheel.arrays.view import ArrayView, byte_count
from ptxwheel.devices import CPU, DeviceId
from ptxwheel.devices.default import cpu_is_default
from ptxwheel.errors import ArgumentError, ArgumentTypeError, DriverError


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
        """Describe an argument, and order the call after the work that makes it. Errors use `name`."""

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        """Contiguous memory for a result or a workspace, freed in stream order when the view is dropped."""

    def result(self, view: ArrayView) -> object:
        """After the launches: a view from `empty` as the caller's kind of array."""


_by_type: dict[type, Library] = {DeviceArray: libraries.Own()}
_DLPACK, _CUDA_ARRAY_INTERFACE = Library(), libraries.CudaArrayInterface()


def _library(array: object) -> Library | None:
    kind = type(array)
    if kind in _by_type:
        return _by_type[kind]
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _by_type.setdefault(kind, Torch(sys.modules["torch"]))
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _by_type.setdefault(kind, libraries.CuPy())
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        return _by_type.setdefault(kind, libraries.Jax())
    if getattr(kind, "__cuda_ndarray__", False) and "numba.cuda" in sys.modules:
        return _by_type.setdefault(kind, libraries.Numba())
    if hasattr(array, "__dlpack_device__"):
        return _DLPACK
    return _CUDA_ARRAY_INTERFACE if hasattr(array, "__cuda_array_interface__") else None


def _require_library(array: object, name: str) -> Library:
    library = _library(array)
    if library is None:
        raise ArgumentTypeError(
            f"{name} must be a GPU array (torch, CuPy, JAX, Numba, or any with __dlpack__ or "
            f"__cuda_array_interface__), not {type(array).__name__}"
        )
    return library


def is_array(value: object) -> bool:
    """Whether `scope_for` knows the value's kind. It may still refuse one that is in host memory."""
    return _library(value) is not None


def default_stream(device: DeviceId) -> int:
    """The stream for a call with no array: the current one of torch or CuPy, if either is in use."""
    if device == CPU:
        return 0
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and torch.cuda.is_initialized():
        return stream_handle(torch.cuda.current_stream(device))
    return 0 if cupy is None else stream_handle(cupy.cuda.get_current_stream(device))


def scope_for(array: object, name: str, stream: object = None) -> Scope:
    """Begin a call on an array's device, and on `stream`, or else its library's current one.

    A host array is refused unless `PTXWHEEL_DEVICE=cpu`. `Kernel.scope_for` goes by the kernel's device.
    """
    if is_host_array(array) and cpu_is_default():
        return HostScope(array, name)
    return gpu_scope_for(array, name, stream)


def gpu_scope_for(array: object, name: str, stream: object = None) -> Scope:
    library = _by_type.get(type(array)) or _require_library(array, name)
    device = library.device(array, name)
    if device is None:
        device = driver.current_device()
    if type(library) is Torch:
        current = library.current_stream(device)
        if stream is None or driver.same_stream(stream_handle(stream), current):
            return _TorchScope(library, array, name, device, current)
    if stream is None:
        return _GeneralScope(library, array, name, device, *(library.stream(array, device) or (0, None)))
    return _GeneralScope(library, array, name, device, stream_handle(stream), stream)


class _GeneralScope:
    """Any mix of libraries and streams.

    An array whose library might reuse its memory while our stream still needs it is kept alive until an
    event, recorded when the scope is dropped, has passed.
    """

    _borrowed: Sequence[object] = ()

    def __init__(
        self, library: Library, first: object, name: str, device: int, stream: int, stream_owner: object
    ) -> None:
        self.device, self.stream = device, stream
        self._library, self._first, self._name = library, first, name
        self._queue = Queue(device, stream, stream_owner, driver.is_capturing(device, stream))
        self._followed: set[int] = set()
        driver.release_unused()

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        library = _require_library(array, name)
        device = library.device(array, name)
        if device not in (None, self.device):
            raise ArgumentError(
                f"{name} is on GPU {device} but {self._name} is on GPU {self.device}: move them to one device"
            )
        view, read_only = library.view(array, name, self._queue)
        if writable and read_only:
            if isinstance(library, libraries.Jax):
                raise ArgumentError(f"{name} is written in place, but JAX arrays are immutable")
            raise ArgumentError(f"{name} is written in place, but it is read-only")
        self._borrow(library, array, view)
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        if self._queue.capturing:
            # A library would hand the memory to another array, which each replay would then overwrite.
            return libraries.pool_array(tuple(shape), dtype, self._queue, lasting=False)
        view = self._library.empty(self._first, tuple(shape), dtype, self._queue)
        if not isinstance(view.owner, driver.Allocation):
            self._borrow(self._library, self._first, view)
        return view

    def result(self, view: ArrayView) -> object:
        if self._queue.capturing:
            # The graph's own memory is gone when a replay ends, so the graph copies the result out.
            with driver.relaxed_capture():
                inside, view = view, self._library.empty(self._first, view.shape, view.dtype, self._queue)
            driver.copy(
                view.pointer, inside.pointer, byte_count(view.shape, view.dtype), self.device, self.stream
            )
        return self._library.wrap(view, self._queue)

    def _borrow(self, library: Library, array: object, view: ArrayView) -> None:
        theirs = library.stream(array, self.device)
        if theirs is not None:
            if library.frees_in_stream_order and driver.same_stream(theirs[0], self.stream):
                return
            if theirs[0] not in self._followed:
                self._followed.add(theirs[0])
                driver.order(self.device, first=theirs[0], then=self.stream)
        self._borrowed = (*self._borrowed, view.owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        borrowed, self._borrowed = self._borrowed, ()
        # What a graph uses is its author's to keep alive, as with any captured work.
        if borrowed and not self._queue.capturing:
            with suppress(DriverError):  # then the launch failed too
                driver.retain(borrowed, self.device, self.stream)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:
        if not exiting():
            self.close()


class _TorchScope:
    """torch on its current stream, where its allocator sees to order, lifetimes and graphs."""

    __slots__ = ("_first", "_name", "_others", "_torch", "device", "stream")

    def __init__(self, torch: Torch, first: object, name: str, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self._torch, self._first, self._name = torch, first, name
        self._others: _GeneralScope | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._others is not None:
            self._others.close()

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        if type(_by_type.get(type(array))) is Torch and array.is_cuda and array.get_device() == self.device:
            return self._torch.read(array, name, self.device)
        if self._others is None:
            self._others = _GeneralScope(self._torch, self._first, self._name, self.device, self.stream, None)
        return self._others.view(array, name, writable)

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        return self._torch.allocate(self._first, tuple(shape), dtype, self.device)

    def result(self, view: ArrayView) -> object:
        return view.owner
