"""An array that stays on a Vulkan device, such as a KV cache."""

import ctypes
import importlib
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

from ptxwheel.devices import host_arrays
from ptxwheel.devices.torch_tensors import is_tensor
from ptxwheel.devices.views import ITEM_SIZES, ArrayView, byte_count, contiguous_strides, is_host_array
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.extents import extent, runs
from ptxwheel.vulkan.batch import Streams
from ptxwheel.vulkan.memory import Allocation, Buffer, Heap

_DLPACK_VULKAN = 7


class VulkanArray:
    """Indexing by integers and slices gives a view, and assigning to one copies from the host.

    `numpy.asarray(array)` reads it back. The memory is freed with the last view of it.
    """

    def __init__(self, view: ArrayView, streams: Streams) -> None:
        self.view, self._streams = view, streams

    def __repr__(self) -> str:
        return f"<VulkanArray {list(self.shape)} {self.dtype} on {self.device}>"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> str:
        """NumPy's name for the element type."""
        return self.view.dtype

    @property
    def device(self) -> str:
        return f"vulkan:{self.view.device}"

    def __len__(self) -> int:
        return self.shape[0]

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_VULKAN, self.view.device

    def __reduce__(self) -> tuple[Callable[..., "VulkanArray"], tuple[Any, str]]:
        """A copy or a pickle has memory of its own."""
        return importlib.import_module("ptxwheel.vulkan").asarray, (self.__array__(), self.device)

    def __getitem__(self, index: Any) -> Self:
        items = list(index) if isinstance(index, tuple) else [index]
        named = sum(item is not None and item is not ... for item in items)
        dots = [place for place, item in enumerate(items) if item is ...] or [len(items)]
        if named > len(self.shape) or len(dots) > 1:
            raise IndexError(f"The index {index!r} does not suit an array of shape {list(self.shape)}.")
        items[dots[0] : dots[0] + 1] = [slice(None)] * (len(self.shape) - named)

        offset, kept, axes = 0, [], zip(self.shape, self.view.strides, strict=True)
        for item in items:
            if item is None:
                kept.append((1, 0))
                continue
            size, stride = next(axes)
            if isinstance(item, slice):
                taken = range(size)[item]
                kept.append((len(taken), stride * taken.step))
                offset += stride * taken.start if taken else 0
            else:
                offset += stride * _position(item, size)
        return self._with(kept, offset)

    def transpose(self, *axes: int) -> Self:
        """A view with the axes in this order, as NumPy's."""
        rank = len(self.shape)
        if sorted(axis + rank * (axis < 0) for axis in axes) != list(range(rank)):
            raise ArgumentError(f"transpose takes each of the {rank} axes once, not {axes}.")
        return self._with([(self.shape[axis], self.view.strides[axis]) for axis in axes])

    def __setitem__(self, index: Any, values: Any) -> None:
        target = self[index]
        dense = _dense(values, target.shape, self.dtype)
        host = host_arrays.describe(dense, "the value", "Vulkan")
        source = host.view.pointer
        buffer, layout = self._buffer, target._layout
        starts, length = runs(target.view.pointer - buffer.address, *layout)
        with self._streams.batch() as batch:
            if len(starts) == 1:
                batch.upload(buffer, starts[0], source, length, host.may_write)
            else:
                batch.scatter(buffer, starts, source, length)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ArgumentError("A VulkanArray reaches the host only as a copy: leave out copy=False.")
        numpy, element = importlib.import_module("numpy"), host_arrays.numpy_type(self.dtype)
        begin, end = extent(self.view.pointer, *self._layout)
        if begin == end:
            return numpy.empty(self.shape, dtype or element)
        with self._streams.batch() as batch:
            host = batch.download(self._buffer, begin - self._buffer.address, end - begin)
            batch.run()
            staged = (ctypes.c_char * (end - begin)).from_address(host)
            values = numpy.ndarray(self.shape, element, staged, self.view.pointer - begin, self._layout[1])
            return values.astype(dtype or element, order="C")

    @property
    def _buffer(self) -> Buffer:
        assert isinstance(self.view.owner, Allocation)
        return self.view.owner.buffer

    @property
    def _layout(self) -> tuple[tuple[int, ...], list[int], int]:
        item_size = ITEM_SIZES[self.dtype]
        return self.shape, [item_size * stride for stride in self.view.strides], item_size

    def _with(self, axes: list[tuple[int, int]], offset: int = 0) -> Self:
        """`axes` holds sizes and strides."""
        pointer = self.view.pointer + offset * ITEM_SIZES[self.dtype]
        shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        return type(self)(self.view._replace(pointer=pointer, shape=shape, strides=strides), self._streams)


def new_view(heap: Heap, shape: Sequence[int], dtype: str) -> ArrayView:
    """Of contiguous device memory, which it owns."""
    memory = Allocation(heap, byte_count(shape, dtype))
    return ArrayView(
        memory.pointer, tuple(shape), contiguous_strides(shape), dtype, heap.adapter.index, memory
    )


def _position(item: Any, size: int) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "shape", ()) != ():
        raise ArgumentTypeError(
            f"A VulkanArray takes integers and slices as its index, not {type(item).__name__}: "
            "index numpy.asarray(array) instead."
        )
    if not -size <= (position := operator.index(item)) < size:
        raise IndexError(f"The index {position} is outside an axis of {size}.")
    return position % size


def _dense(values: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """A contiguous host array. Only a Python number is converted, since a cast could hide a mistake."""
    if not is_tensor(values):
        numpy = importlib.import_module("numpy")
        is_typed = is_host_array(values) or isinstance(values, VulkanArray | numpy.generic)
        values = numpy.asarray(values, None if is_typed else host_arrays.numpy_type(dtype))
    given = host_arrays.describe(values, "the value", "Vulkan").view
    if given.dtype != dtype:
        raise ArgumentTypeError(f"The value is {given.dtype}, and the array holds {dtype}: cast it.")
    if len(given.shape) > len(shape) or any(
        size not in (1, wanted) for size, wanted in zip(given.shape[::-1], shape[::-1], strict=False)
    ):
        raise ArgumentError(
            f"The value has shape {list(given.shape)}, which does not broadcast to {list(shape)}."
        )
    if is_tensor(values):
        return values.expand(shape).contiguous()
    return numpy.asarray(values if values.shape == shape else numpy.broadcast_to(values, shape), order="C")
