"""One call on a GPU: its stream, the order of its work, and the lifetimes of its arrays."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self, cast

from ptxwheel import driver
from ptxwheel.devices.cuda import libraries
from ptxwheel.devices.cuda.libraries import Library, Queue, Torch, by_type, library_of
from ptxwheel.devices.interface import Scope
from ptxwheel.devices.torch_tensors import mark_as_written
from ptxwheel.devices.views import ArrayView, byte_count, stream_handle
from ptxwheel.errors import ArgumentError, DriverError


class _Closed:
    """Takes the place of a closed scope's first array, so that the scope no longer holds it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _closed_error()


def _closed_error() -> ArgumentError:
    return ArgumentError("This call's scope is closed: use it inside its `with` block, or begin another.")


CLOSED = _Closed()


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
                jax = cast(libraries.Jax, by_type[type(self.from_jax[0])])
                jax.keep_for_us(self.from_jax, self._queue)
        self.owners, self.from_jax = [], []


class GeneralScope:
    """For any mix of libraries and streams."""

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
        self._first, self._token = CLOSED, None

    def view(self, array: object, name: str, writable: bool = False) -> ArrayView:
        if self._first is CLOSED:
            raise _closed_error()
        library = library_of(array, name)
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
        if writable:
            mark_as_written(array)
        if isinstance(library, libraries.Jax):
            self._guarded().from_jax.append(array)
        else:
            self._borrow(library, array, view)
        return view

    def empty(self, shape: Sequence[int], dtype: str) -> ArrayView:
        if self._first is CLOSED:
            raise _closed_error()
        theirs = self._library.stream(self._first, self.device)
        if theirs is not None and theirs[0] not in self._followed:
            self._follow(theirs)  # which joins their capture, if there is one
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
            if self._first is CLOSED:
                raise _closed_error()
            # The graph's own memory is gone when a replay ends, so the graph copies the result out.
            inside, nbytes = view, byte_count(view.shape, view.dtype)
            view = driver.outside_capture(
                self._library.empty, self._first, view.shape, view.dtype, self._queue
            )
            self._follow(self._library.stream(self._first, self.device))
            driver.copy(view.pointer, inside.pointer, nbytes, self.device, self.stream)
        return self._library.wrap(view, self._queue)

    def _is_capturing(self) -> bool:
        """Ask anew: our stream joins a capture when we, or a DLPack producer, make it wait for one."""
        if not self._queue.capturing and driver.is_capturing(self.device, self.stream):
            self._queue = self._queue._replace(capturing=True)
        return self._queue.capturing

    def _follow(self, theirs: tuple[int, object] | None) -> None:
        """Wait for a library's stream, once for each array: it may have made or filled one a moment ago."""
        if theirs is not None:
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


class TorchScope:
    """On torch's current stream, where torch's allocator looks after order, lifetimes and graphs."""

    __slots__ = ("_first", "_name", "_others", "_torch", "_workspaces", "device", "stream")

    def __init__(self, torch: Torch, first: Any, name: str, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self._torch, self._first, self._name = torch, first, name
        self._others: GeneralScope | None = None
        self._workspaces: tuple[object, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._first, self._workspaces = CLOSED, ()
        if self._others is not None:
            self._others.close()

    close = __exit__

    def view(self, array: Any, name: str, writable: bool = False) -> ArrayView:
        first = self._first
        if array is first or (
            (type(array) is type(first) or type(by_type.get(type(array))) is Torch)
            and array.is_cuda
            and array.get_device() == self.device
        ):
            if writable:
                mark_as_written(array)
            return self._torch.read(array, name, self.device)
        if self._others is None:
            self._others = GeneralScope(self._torch, self._first, self._name, self.device, self.stream, None)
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


def gpu_scope_for(array: object, name: str, stream: object = None) -> Scope:
    library = by_type.get(type(array)) or library_of(array, name)
    device = library.device(array, name)
    if device is None:
        device = driver.current_device()
    if type(library) is Torch:
        current = library.current_stream(device)
        if stream is None or driver.same_stream(stream_handle(stream), current):
            return TorchScope(library, array, name, device, current)
    if stream is None:
        return GeneralScope(library, array, name, device, *(library.stream(array, device) or (0, None)))
    return GeneralScope(library, array, name, device, stream_handle(stream), stream)
