"""Descriptors for the tensor memory accelerator (TMA) of compute capability 9.0 and later."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from ptxwheel.driver import devices
from ptxwheel.driver.api import c_function, cuda, failure, version
from ptxwheel.driver.context import in_context
from ptxwheel.errors import ArgumentError
from ptxwheel.hardware import element_type_code, swizzle_code

SIZE = 128
_ALIGNMENT = 128  # CUDA 12 asks for 64, and CUDA 13 declares 128
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # by CUtensorMapDataType
_NO_INTERLEAVE, _L2_PROMOTION_128B, _ZERO_FILL = 0, 2, 0

# Drivers up to CUDA 13.1 can set bit 85 of a descriptor for a tensor that spans less than 128 KiB, and
# Blackwell then reads outside the tensor. CUTLASS and Triton clear the bit too. Hopper ignores it.
_LAST_FAULTY_DRIVER = (13, 1)
_SMALL_TENSOR_BYTES = 128 << 10
_FAULTY_BYTE, _FAULTY_BIT = divmod(85, 8)


class _Descriptor:
    """Memory for one encoded descriptor, and the driver's call that fills it.

    The bindings would encode into storage of their own, which is aligned only by luck, and take far longer.
    """

    def __init__(self, kind: int, box: Sequence[int], swizzle: int) -> None:
        storage, rank = bytearray(SIZE + _ALIGNMENT), len(box)
        base = ctypes.addressof(ctypes.c_char.from_buffer(storage))
        start = -base % _ALIGNMENT
        self.handle, self.bytes = cuda().CUtensorMap(base + start), memoryview(storage)[start : start + SIZE]
        self.sizes: Sequence[int] = ()  # that it holds
        self.is_faulty = False
        self.pointer, self.numbers = ctypes.c_void_p(), (ctypes.c_uint64 * (2 * rank))()
        self.encode = functools.partial(
            c_function("cuTensorMapEncodeTiled"),  # with no types to convert to, a call is quicker
            ctypes.c_void_p(base + start), kind, rank, self.pointer,
            ctypes.byref(self.numbers), ctypes.byref(self.numbers, 8 * rank),  # the shape and the strides
            ctypes.byref((ctypes.c_uint32 * rank)(*(min(size, 2**32 - 1) for size in box))),
            ctypes.byref((ctypes.c_uint32 * rank)(*[1] * rank)),
            _NO_INTERLEAVE, swizzle, _L2_PROMOTION_128B, _ZERO_FILL,
        )  # fmt: skip


class TensorMap:
    """A tiled view of a tensor, which reads zeros out of bounds.

    `shape` and `box` go from the innermost dimension outwards. `byte_strides` has one entry fewer, as the
    innermost dimension is dense. It is slow to make, so make one per box and keep it.
    """

    def __init__(
        self,
        device: int,
        shape: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        *,
        dtype: str = "float16",
        swizzle: int = 128,
    ) -> None:
        self._device, self._sizes, self._box, self._rank = (
            device,
            (*shape, *byte_strides),
            tuple(box),
            len(box),
        )
        if not len(shape) == len(box) == len(byte_strides) + 1:
            layout = f"shape={tuple(shape)}, byte_strides={tuple(byte_strides)}, box={tuple(box)}"
            raise ArgumentError(f"A tensor map's box has as many sizes as its shape: {layout}.")
        self._kind, self._swizzle = element_type_code(dtype), swizzle_code(swizzle)
        self._pack_sizes = struct.Struct(f"{len(self._sizes)}Q").pack_into
        self._element_bytes = _ELEMENT_BYTES[self._kind]
        self._outer_axes = [(axis, len(box) + axis - 1) for axis in range(1, len(box))]  # places in `sizes`
        self._driver_is_faulty = version() <= _LAST_FAULTY_DRIVER
        # An encoding may depend on the kind of GPU. Among equals, whichever context is current will do.
        self._gpus_are_alike = len({devices.device(each).arch for each in range(devices.device_count())}) == 1
        self._idle: list[_Descriptor] = []  # one for each thread at work

    def at(self, pointer: int, sizes: tuple[int, ...] | None = None) -> bytes:
        """The descriptor of a tensor at this address, a multiple of 16, as a kernel takes it.

        `sizes` is `(*shape, *byte_strides)` of a tensor that differs in those from the map's own.
        """
        try:
            descriptor = self._idle.pop()
        except IndexError:
            descriptor = _Descriptor(self._kind, self._box, self._swizzle)
        sizes = sizes or self._sizes
        # Each call needs a context, and a new thread has none.
        if sizes == descriptor.sizes:
            replace = cuda().cuTensorMapReplaceAddress
            if replace(descriptor.handle, pointer)[0]:
                self._check(in_context(self._device, replace, descriptor.handle, pointer)[0], pointer, sizes)
        else:
            try:
                self._pack_sizes(descriptor.numbers, 0, *sizes)
            except struct.error:
                self._check(cuda().CUresult.CUDA_ERROR_INVALID_VALUE, pointer, sizes)
            descriptor.pointer.value = pointer
            if not (descriptor.sizes and self._gpus_are_alike) or descriptor.encode():
                self._check(cuda().CUresult(in_context(self._device, descriptor.encode)), pointer, sizes)
            descriptor.sizes = sizes
            descriptor.is_faulty = self._driver_is_faulty and self._is_small(sizes)
        if descriptor.is_faulty:
            descriptor.bytes[_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
        encoded = descriptor.bytes.tobytes()
        self._idle.append(descriptor)
        return encoded

    def _is_small(self, sizes: Sequence[int]) -> bool:
        span = sizes[0] * self._element_bytes
        for size, stride in self._outer_axes:
            span += (sizes[size] - 1) * sizes[stride]
            if span >= _SMALL_TENSOR_BYTES:
                return False
        return span < _SMALL_TENSOR_BYTES

    def _check(self, status: Any, pointer: int, sizes: Sequence[int]) -> None:
        if status:
            layout = f"shape={sizes[: self._rank]}, byte_strides={sizes[self._rank :]}, box={self._box}"
            raise failure(status, f"making a tensor map at {pointer:#x} with {layout}")
