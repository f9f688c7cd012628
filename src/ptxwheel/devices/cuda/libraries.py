"""What differs between array libraries: where an array is, its stream, and how to make another."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ptxwheel import driver
from ptxwheel.devices.cuda import dlpack
from ptxwheel.devices.cuda.device_array import TYPE_KINDS, DeviceArray
from ptxwheel.devices.torch_tensors import TensorReader, has_plain_memory, is_tensor, no_plain_memory_error
from ptxwheel.devices.views import (
    ArrayView,
    byte_count,
    contiguous_strides,
    element_strides,
    host_array_error,
    is_instance,
)
from ptxwheel.errors import ArgumentError, ArgumentTypeError, UnsupportedError


class Queue(NamedTuple):
    """Where one call's work goes."""

    device: int
    stream: int
    stream_owner: object  # keeps the stream alive
    capturing: bool


def pool_array(shape: tuple[int, ...], dtype: str, queue: Queue, *, lasting: bool) -> ArrayView:
    memory = driver.Allocation(
        byte_count(shape, dtype), queue.device, queue.stream, queue.stream_owner, lasting=lasting
    )
    return ArrayView(memory.pointer, shape, contiguous_strides(shape), dtype, queue.device, memory)


class Library:
    """Any DLPack producer. Subclasses say what a library does differently."""

    # Whether the library only hands freed memory to later work on its current stream. If so, a launch on that
    # stream need not keep its arrays alive.
    frees_in_stream_order = False

    def device(self, array: Any, name: str) -> int | None:
        """The array's GPU; None if it is empty and has none. Refuses host arrays."""
        kind, index = array.__dlpack_device__()
        if kind not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            raise host_array_error(name, "host" if kind in (1, 3) else "another kind of device's")
        return int(index)

    def stream(self, array: Any, device: int) -> tuple[int, object] | None:
        """The stream that the library works on the array in, and its owner; None if it does not tell."""
        return None

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        """The view, and whether it is read-only."""
        # A graph cannot wait for outside work. DLPack's number for the default stream is 1.
        return dlpack.read(array, name, -1 if queue.capturing else queue.stream or 1)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, queue: Queue) -> ArrayView:
        """Memory that can become a result, usable after the work now on `stream(like)`."""
        return pool_array(shape, dtype, queue, lasting=True)

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        return DeviceArray(view, queue.stream, queue.stream_owner)


class Own(Library):
    """Our own `DeviceArray`."""

    frees_in_stream_order = True

    def stream(self, array: DeviceArray, device: int) -> tuple[int, object]:
        return array.stream, array.stream_owner

    def view(self, array: DeviceArray, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        return array.view, False


class Torch(TensorReader, Library):
    frees_in_stream_order = True

    def __init__(self, torch: Any) -> None:
        super().__init__(torch)
        self.new_storage = torch.UntypedStorage
        # The private call takes 0.14 microseconds and the public one 6.
        self.current_stream: Callable[[int], int] = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        )

    def device(self, array: Any, name: str) -> int:
        if not array.is_cuda:
            raise host_array_error(name, "host" if array.is_cpu else str(array.device))
        index: int = array.get_device()
        return index

    def stream(self, array: Any, device: int) -> tuple[int, object]:
        return self.current_stream(device), None

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        return self.read(array, name, queue.device), False

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, queue: Queue) -> ArrayView:
        return self.allocate(like, shape, dtype, queue.device)

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        return view.owner


class _TorchWithoutPlainMemory(Torch):
    def read(self, tensor: Any, name: str, device: int) -> ArrayView:
        raise no_plain_memory_error(tensor, name)


class CudaArrayInterface(Library):
    def device(self, array: Any, name: str) -> int | None:
        interface = array.__cuda_array_interface__
        if not all(interface["shape"]):
            return None
        device = driver.pointer_device(interface["data"][0] or 0)
        if device is None:
            raise host_array_error(name, "host")
        return device

    def stream(self, array: Any, device: int) -> tuple[int, object] | None:
        stream = array.__cuda_array_interface__.get("stream")
        # A stream that is not a default one is only promised to live as long as the array.
        return None if stream is None else (stream, array if stream > 2 else None)

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise ArgumentTypeError(f"{name} is a masked array: pass its data")
        shape, (pointer, read_only) = tuple(interface["shape"]), interface["data"]
        order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
        item_size = int(size.partition("[")[0])
        if kind in TYPE_KINDS and order != ">":
            dtype = "bool" if kind == "b" else f"{TYPE_KINDS[kind]}{8 * item_size}"
        else:  # such as bfloat16, which the protocol has no name for
            dtype = str(getattr(array, "dtype", interface["typestr"]))
        strides = interface.get("strides")
        strides = element_strides(strides, item_size, name) if strides else contiguous_strides(shape)
        return ArrayView(pointer or 0, shape, strides, dtype, queue.device, array), bool(read_only)


class Numba(CudaArrayInterface):
    """Results come from our pool, as Numba's own allocator waits for the GPU when it frees."""

    def stream(self, array: Any, device: int) -> tuple[int, object]:
        return int(array.stream), array.stream

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        cuda = sys.modules["numba.cuda"]
        with cuda.gpus[queue.device]:
            array = cuda.as_cuda_array(super().wrap(view, queue), sync=False)
        return array.view(view.dtype) if array.dtype.kind == "V" else array


class CuPy(Library):
    frees_in_stream_order = True

    def device(self, array: Any, name: str) -> int:
        return int(array.device.id)

    def stream(self, array: Any, device: int) -> tuple[int, object]:
        stream = sys.modules["cupy"].cuda.get_current_stream(device)
        return stream.ptr, stream

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        strides = element_strides(array.strides, array.itemsize, name)
        return ArrayView(
            array.data.ptr, array.shape, strides, array.dtype.name, array.device.id, array
        ), False

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, queue: Queue) -> ArrayView:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(queue.device):
            return self.view(cupy.empty(shape, dtype), "the result", queue)[0]

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        return view.owner


class Jax(Library):
    """JAX's arrays are immutable, so a result is made from raw memory only after it has been written."""

    def __init__(self) -> None:
        self._markers: dict[int, ArrayView] = {}
        self._use = sys.modules["jax"].jit(lambda marker, array: marker + 1, keep_unused=True)

    def device(self, array: Any, name: str) -> int | None:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentTypeError(f"{name} is a JAX tracer: call kernels outside jit, grad and vmap")
        if len(array.devices()) != 1:
            raise ArgumentError(f"{name} is spread over several devices: pass one shard's data")
        return super().device(array, name)

    def view(self, array: Any, name: str, queue: Queue) -> tuple[ArrayView, bool]:
        if queue.capturing:
            raise UnsupportedError(f"{name} is a JAX array, which cannot be part of a captured CUDA graph")
        return super().view(array, name, queue)[0], True

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, queue: Queue) -> ArrayView:
        # JAX takes most of the GPU's memory at its start, so ours must come from it. It compiles a fill
        # for each new size: rounding up to four significant bits keeps the sizes few.
        nbytes = max(byte_count(shape, dtype), 256)
        step = 1 << nbytes.bit_length() - 4
        (device,) = like.devices()
        memory = sys.modules["jax"].numpy.empty(nbytes + -nbytes % step, "uint8", device=device)
        raw, _ = self.view(memory, "the result", queue)
        return raw._replace(shape=shape, strides=contiguous_strides(shape), dtype=dtype)

    def wrap(self, view: ArrayView, queue: Queue) -> object:
        return sys.modules["jax"].numpy.from_dlpack(super().wrap(view, queue))

    def keep_for_us(self, arrays: Sequence[Any], queue: Queue) -> None:
        """Make JAX itself leave the arrays alone until the work now on our stream is done.

        XLA refuses to donate an array for as long as we hold its export, and would overwrite it under our
        kernel if we just let go. But it does wait for an array's pending uses. So each array gets one more
        use, in a computation that cannot start before a marker that follows our stream.
        """
        if queue.device not in self._markers:
            self._markers[queue.device] = self.empty(arrays[0], (1,), "uint8", queue)
        marker = self.wrap(self._markers[queue.device], queue)
        for array in arrays:
            self._use(marker, array)


by_type: dict[type, Library] = {DeviceArray: Own()}
_DLPACK, _CUDA_ARRAY_INTERFACE = Library(), CudaArrayInterface()


def library_of(array: Any, name: str) -> Library:
    """Tell which library an array belongs to, without importing any."""
    kind = type(array)
    if kind in by_type:
        return by_type[kind]
    if is_tensor(array):
        reader = Torch if has_plain_memory(array.__class__) else _TorchWithoutPlainMemory
        return by_type.setdefault(kind, reader(sys.modules["torch"]))
    if is_instance(array, "cupy", "ndarray"):
        return by_type.setdefault(kind, CuPy())
    if is_instance(array, "jax", "Array"):
        return by_type.setdefault(kind, Jax())
    if getattr(kind, "__cuda_ndarray__", False) and "numba.cuda" in sys.modules:
        return by_type.setdefault(kind, Numba())
    if hasattr(array, "__dlpack_device__"):
        return _DLPACK
    if hasattr(array, "__cuda_array_interface__"):
        return _CUDA_ARRAY_INTERFACE
    raise ArgumentTypeError(
        f"{name} must be a GPU array (torch, CuPy, JAX, Numba, or any with __dlpack__ or "
        f"__cuda_array_interface__), not {type(array).__name__}"
    )
