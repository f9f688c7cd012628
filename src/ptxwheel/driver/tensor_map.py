"""Descriptors for the tensor memory accelerator (TMA) of compute capability 9.0 and later."""

import ctypes
from collections.abc import Sequence
from typing import Any

from ptxwheel.devices.tensor_maps import element_type_code, swizzle_code
from ptxwheel.driver.api import cuda, failure, version
from ptxwheel.driver.context import in_context

SIZE = 128
_ALIGNMENT = 128  # CUDA 12 asks for 64, and CUDA 13 declares 128
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # by CUtensorMapDataType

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
        cu = cuda()
        self._kind = cu.CUtensorMapDataType(element_type_code(dtype))
        self._arguments = (
            [cu.cuuint64_t(size) for size in shape],
            [cu.cuuint64_t(stride) for stride in byte_strides],
            [cu.cuuint32_t(size) for size in box],
            [cu.cuuint32_t(1)] * len(shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(swizzle_code(swizzle)),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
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
        cu = cuda()
        rank = len(self._arguments[0])
        status, made = in_context(
            self._device, cu.cuTensorMapEncodeTiled, self._kind, rank, pointer, *self._arguments
        )
        self._check(status, pointer)
        # The driver wants an alignment that the bindings' own objects only have by luck.
        storage = bytearray(SIZE + _ALIGNMENT)
        base = ctypes.addressof(ctypes.c_char.from_buffer(storage))
        start = -base % _ALIGNMENT
        window = memoryview(storage)[start : start + SIZE]
        window[:] = ctypes.string_at(made.getPtr(), SIZE)
        return cu.CUtensorMap(base + start), window

    def _check(self, status: Any, pointer: int) -> None:
        if status:
            raise failure(status, f"making a tensor map at {pointer:#x} with {self._layout}")
