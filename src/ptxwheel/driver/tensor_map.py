"""Descriptors for the tensor memory accelerator (TMA) of compute capability 9.0 and later."""

import ctypes
from collections.abc import Sequence
from typing import Any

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


class TensorMap:
    """A tiled view of a tensor, which reads zeros out of bounds.

    `shape` and `box` go from the innermost dimension outwards. `byte_strides` has one entry fewer, as the
    innermost dimension is dense. Only the address changes between calls, so make one per layout and keep it.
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
        self._device = device
        self._layout = f"shape={tuple(shape)}, byte_strides={tuple(byte_strides)}, box={tuple(box)}"
        if not len(shape) == len(box) == len(byte_strides) + 1:
            raise ArgumentError(f"A tensor map's box has as many sizes as its shape: {self._layout}.")
        self._kind, self._rank = element_type_code(dtype), len(shape)
        self._arguments = (
            (ctypes.c_uint64 * len(shape))(*shape),
            (ctypes.c_uint64 * len(shape))(*byte_strides),
            (ctypes.c_uint32 * len(shape))(*(min(size, 2**32 - 1) for size in box)),
            (ctypes.c_uint32 * len(shape))(*[1] * len(shape)),
            *(_NO_INTERLEAVE, swizzle_code(swizzle), _L2_PROMOTION_128B, _ZERO_FILL),
        )
        strides = (_ELEMENT_BYTES[element_type_code(dtype)], *byte_strides)
        span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=False)) + strides[0]
        self._clears_faulty_bit = span < _SMALL_TENSOR_BYTES and version() <= _LAST_FAULTY_DRIVER
        self._idle: list[tuple[Any, memoryview]] = []  # one descriptor per thread at work

    def at(self, pointer: int) -> bytes:
        """The descriptor of a tensor at this address, a multiple of 16, as a kernel takes it."""
        try:
            slot = self._idle.pop()
        except IndexError:
            slot = self._encode(pointer)
        replace = cuda().cuTensorMapReplaceAddress
        if replace(slot[0], pointer)[0]:
            # The call needs a context, and a new thread has none.
            self._check(in_context(self._device, replace, slot[0], pointer)[0], pointer)
        if self._clears_faulty_bit:
            slot[1][_FAULTY_BYTE] &= ~(1 << _FAULTY_BIT)
        encoded = slot[1].tobytes()
        self._idle.append(slot)
        return encoded

    def _encode(self, pointer: int) -> tuple[Any, memoryview]:
        """The bindings would encode into storage of their own, which is aligned only by luck."""
        address, number = ctypes.c_void_p, ctypes.c_int
        encode = c_function("cuTensorMapEncodeTiled", address, number, number, *[address] * 5, *[number] * 4)
        storage = bytearray(SIZE + _ALIGNMENT)
        base = ctypes.addressof(ctypes.c_char.from_buffer(storage))
        start = -base % _ALIGNMENT
        arguments = (base + start, self._kind, self._rank, pointer, *self._arguments)
        self._check(cuda().CUresult(in_context(self._device, encode, *arguments)), pointer)
        return cuda().CUtensorMap(base + start), memoryview(storage)[start : start + SIZE]

    def _check(self, status: Any, pointer: int) -> None:
        if status:
            raise failure(status, f"making a tensor map at {pointer:#x} with {self._layout}")
