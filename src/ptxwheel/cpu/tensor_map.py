"""Tensor maps for the CPU device's TMA, refused wherever cuTensorMapEncodeTiled would refuse them."""

import struct
from collections.abc import Sequence

from ptxwheel.errors import ArgumentError
from ptxwheel.hardware import element_type_code, swizzle_code

# TensorMap in core/instructions/memory/tensor_copies.cpp, after its address.
_FIELDS = struct.Struct("<5I20s5B5B5B65x")
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2)  # by the driver's code
_PTX_CODES = {8: 9, 9: 10}  # `tensormap.replace` numbers float64 and bfloat16 differently


def _padded(values: Sequence[int], length: int) -> list[int]:
    return [*values, *[0] * (length - len(values))]


class TensorMap:
    def __init__(
        self, shape: Sequence[int], byte_strides: Sequence[int], box: Sequence[int], dtype: str, swizzle: int
    ) -> None:
        self._box, self._dtype, self._swizzle = box, dtype, swizzle
        code, swizzling, rank = element_type_code(dtype), swizzle_code(swizzle), len(shape)
        row_bytes = _ELEMENT_BYTES[code] * box[0] if box else 0
        rules = {
            "it needs 1 to 5 sizes, as many in the box, and one stride fewer": (
                1 <= rank <= 5 and len(box) == rank == len(byte_strides) + 1
            ),
            "sizes go from 1 to 2**32": all(0 < size <= 2**32 for size in shape),
            "strides are multiples of 16 below 2**40": all(
                0 <= n < 2**40 and n % 16 == 0 for n in byte_strides
            ),
            "the box's sizes go from 1 to 256": all(0 < size <= 256 for size in box),
            "a row of the box is a multiple of 16 bytes": row_bytes % 16 == 0,
            "a row of the box is no wider than the swizzle": row_bytes <= (swizzle or row_bytes),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ArgumentError(
                f"No tensor map has shape={tuple(shape)}, byte_strides={tuple(byte_strides)} and "
                f"box={tuple(box)}: {broken[0]}."
            )
        sizes = [size % 2**32 for size in shape]
        strides = b"".join(int(stride).to_bytes(5, "little") for stride in byte_strides)
        self._fields = _FIELDS.pack(
            *_padded(sizes, 5), strides, *_padded([size % 256 for size in box], 5), *[1] * 5,
            rank - 1, _PTX_CODES.get(code, code), 0, swizzling, 0,
        )  # fmt: skip

    def at(self, pointer: int, sizes: tuple[int, ...] | None = None) -> bytes:
        if sizes:
            rank = len(self._box)
            return TensorMap(sizes[:rank], sizes[rank:], self._box, self._dtype, self._swizzle).at(pointer)
        if not pointer or pointer % 16:
            raise ArgumentError(f"A tensor map needs an address that is a multiple of 16, not {pointer:#x}.")
        return struct.pack("<Q", pointer) + self._fields
