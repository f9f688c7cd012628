"""One call's device and stream, and the arrays that it reads and makes."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, Protocol, Self, cast

from ptxwheel import driver
from ptxwheel.arrays import libraries
from ptxwheel.arrays.device_array import DeviceArray
from ptxwheel.arrays.host import HostScope, is_host_array
from ptxwheel.arrays.libraries import Library, Queue
from ptxwheel.arrays.stream import stream_handle
from ptxwheel.arrays.torch_tensors import Torch, torch_library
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

    def workspace(self, nbytes: int) -> int:
        """The address, a multiple of 256, of scratch memory that lasts until the scope is closed."""

    def result(self, view: ArrayView) -> object:
        """After the launches: a view from `empty` as the caller's kind of array."""


_by_type: dict[type, Library] = {DeviceArray: libraries.Own()}
_DLPACK, _CUDA_ARRAY_INTERFACE = Library(), libraries.CudaArrayInterface()


def _library(array: object) -> Library | None:
    kind = type(array)
    if kind in _by_type:
        return _by_type[kind]
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _by_type.setdefault(kind, torch_library(array))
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


class _Closed:
    """Takes the place of a closed scope's first array, so that the scope no longer holds it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _closed_error()


def _closed_error() -> ArgumentError:
    return ArgumentError("This call's scope is closed: use it inside its `with` block, or begin another.")


_CLOSED = _Closed()


class _Borrowed:
    """The arrays of one call whose libraries might reuse their memory while our stream still needs it."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.owners: list[object] = []
        self.from_jax: list[object] = []

    def give_back(self) -> None:
        if not (self.owners or self.from_jax):
            return
        device, stream = self._queue.device, self._queue.stream
        with suppress(DriverError):  # then the launch has failed too, and says why
            if driver.is_capturing(device, stream):
                # Whoever captures a graph keeps its arrays alive, as with any captured work.
                driver.rejoin_capture(device, stream)
            elif self.owners:
                driver.retain(self.owners, device, stream)
            if self.from_jax:
                jax = cast(libraries.Jax, _library(self.from_jax[0]))
                jax.keep_for_us(self.from_jax, self._queue)
        self.owners, self.from_jax = [], []


class _GeneralScope:
    """A call on any mix of libraries and streams."""

    def __init__(
        self, library: Library, first: object, name: str, device: int, stream: int, stream_owner: object
    ) -> None:
        self.device, self.stream = device, stream
        self._library, self._first, self._name = library, first, name
        self._queue = Queue(device, stream, stream_owner, driver.is_capturing(device, stream))
        self._followed: set[int] = set()
        self._borrowed = _Borrowed(self._queue)
        self._workspaces: list[ArrayView] = []
        self._token: object = None
        driver.release_unused()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._workspaces.clear()
        self._borrowed.give_back()
        self._first, self._token = _CLOSED, None

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        if self._first is _CLOSED:
            raise _closed_error()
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
        if isinstance(library, libraries.Jax):
            self._guarded().from_jax.append(array)
        else:
            self._borrow(library, array, view)
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        if self._first is _CLOSED:
            raise _closed_error()
        self._follow(self._library.stream(self._first, self.device))
        if self._is_capturing():
            # A library would hand the memory to another array, which each replay would then overwrite.
            return libraries.pool_array(tuple(shape), dtype, self._queue, lasting=False)
        view = self._library.empty(self._first, tuple(shape), dtype, self._queue)
        if not isinstance(view.owner, driver.Allocation):
            self._borrow(self._library, self._first, view)
        return view

    def workspace(self, nbytes: int) -> int:
        self._workspaces.append(self.empty((nbytes,), "uint8"))
        return self._workspaces[-1].pointer

    def result(self, view: ArrayView) -> object:
        if self._queue.capturing:
            if self._first is _CLOSED:
                raise _closed_error()
            # The graph's own memory is gone when a replay ends, so the graph copies the result out.
            inside, nbytes = view, byte_count(view.shape, view.dtype)
            view = driver.outside_capture(
                self._library.empty, self._first, view.shape, view.dtype, self._queue
            )
            driver.copy(view.pointer, inside.pointer, nbytes, self.device, self.stream)
        return self._library.wrap(view, self._queue)

    def _is_capturing(self) -> bool:
        """Ask anew: our stream joins a capture when we, or a DLPack producer, make it wait for one."""
        if not self._queue.capturing and driver.is_capturing(self.device, self.stream):
            self._queue = self._queue._replace(capturing=True)
        return self._queue.capturing

    def _follow(self, theirs: tuple[int, object] | None) -> None:
        if theirs is not None and theirs[0] not in self._followed:
            self._followed.add(theirs[0])
            driver.order(self.device, first=theirs[0], then=self.stream)

    def _borrow(self, library: Library, array: object, view: ArrayView) -> None:
        theirs = library.stream(array, self.device)
        if (
            theirs is not None
            and library.frees_in_stream_order
            and driver.same_stream(theirs[0], self.stream)
        ):
            return
        self._follow(theirs)
        self._guarded().owners.append(view.owner)

    def _guarded(self) -> _Borrowed:
        """Return the borrowed arrays, having arranged to give them back even if the scope is never closed."""
        if self._token is None:
            self._token = driver.when_dropped(self._borrowed.give_back)
        return self._borrowed


class _TorchScope:
    """A call on torch's current stream, where torch's allocator looks after order, lifetimes and graphs."""

    __slots__ = ("_first", "_name", "_others", "_torch", "_workspaces", "device", "stream")

    def __init__(self, torch: Torch, first: Any, name: str, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self._torch, self._first, self._name = torch, first, name
        self._others: _GeneralScope | None = None
        self._workspaces: tuple[object, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._first, self._workspaces = _CLOSED, ()
        if self._others is not None:
            self._others.close()

    close = __exit__

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        if array is self._first or (
            type(_by_type.get(type(array))) is Torch and array.is_cuda and array.get_device() == self.device
        ):
            return self._torch.read(array, name, self.device)
        if self._others is None:
            self._others = _GeneralScope(self._torch, self._first, self._name, self.device, self.stream, None)
        return self._others.view(array, name, writable)

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        return self._torch.allocate(self._first, tuple(shape), dtype, self.device)

    def workspace(self, nbytes: int) -> int:
        # A storage comes from the same allocator as a tensor, without going through torch's dispatcher.
        storage = self._torch.new_storage(nbytes, device=self._first.device)
        self._workspaces += (storage,)
        pointer: int = storage.data_ptr()
        return pointer

    def result(self, view: ArrayView) -> object:
        return view.owner
