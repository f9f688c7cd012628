"""Checks the formats of a quantised cache, and the scales of an fp8 one."""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.layout import ArrayLayout, Strides
from ptxwheel.fattn.integers import VECTOR_BYTES, ceil_div

BLOCK_VALUES = 32
FP8_TYPE = "float8_e4m3fn"
SCALE_NAMES = ("k_scale", "v_scale")
_WORD_BYTES = 4


class Format(IntEnum):
    """Numbered as in quantised/formats.cuh. A plain tensor has q's type."""

    plain = 0
    q8_0 = 1
    q4_0 = 2
    fp8 = 3

    @property
    def block_bytes(self) -> int:
        return (64, 34, 18, 32)[self]

    @property
    def has_block_scales(self) -> bool:
        return self in (Format.q8_0, Format.q4_0)


_NAMED = {None: Format.plain, "q8_0": Format.q8_0, "q4_0": Format.q4_0, "fp8": Format.fp8}


class Row(NamedTuple):
    """One head of one key or value, as it is stored."""

    format: Format
    size: int  # in values

    @property
    def nbytes(self) -> int:
        return self.size * self.format.block_bytes // BLOCK_VALUES

    @property
    def item_size(self) -> int:
        return 2 if self.format is Format.plain else 1

    @property
    def width(self) -> int:
        """The length of the array's last axis."""
        return self.nbytes // self.item_size

    def pitch(self, step: int) -> int:
        """The bytes from one row to the next in shared memory, as in quantised/rows.cuh."""
        whole_blocks = ceil_div(self.size, BLOCK_VALUES) * self.format.block_bytes
        return (ceil_div(whole_blocks, step) | 1) * step

    def can_be_copied(self, address: int, extents: Sequence[int], strides: Strides) -> bool:
        """Whether all rows can move in the widest unit that divides their length."""
        unit = math.gcd(self.nbytes, VECTOR_BYTES)
        outer = [stride for extent, stride in zip(extents, strides, strict=False) if extent > 1]
        if strides[3] != self.item_size or math.gcd(unit, address, *outer) != unit:
            return False
        # A row that starts inside a word is copied from the word's start, which must be part of the array.
        return unit >= _WORD_BYTES or (address % _WORD_BYTES == 0 and min(outer, default=0) >= 0)


def check_kv_format(given: Any) -> tuple[Format, Format]:
    pair = given if isinstance(given, tuple | list) and len(given) == 2 else (given, given)
    if not all(isinstance(each, str | None) and each in _NAMED for each in pair):
        raise ArgumentError(
            f'kv_format must be "q8_0", "q4_0", "fp8" or None, or a pair of them for K and V, not {given!r}.'
        )
    return _NAMED[pair[0]], _NAMED[pair[1]]


def format_of(cache: ArrayLayout, named: Format, dtype: str, like: str) -> Format:
    """Check a cache's type against its entry in `kv_format`. A plain one has `dtype`, as does `like`."""
    if cache.dtype == FP8_TYPE and named in (Format.plain, Format.fp8):
        return Format.fp8
    if named is not Format.plain:
        if cache.dtype != "uint8":
            raise ArgumentTypeError(
                f"{cache.name} is {cache.dtype}, but kv_format says {named.name}, which is stored as uint8: "
                "pass the quantised bytes, or give None as its format."
            )
    elif cache.dtype == "uint8":
        raise ArgumentTypeError(f'{cache.name} is uint8: say what its bytes hold, as in kv_format="q8_0".')
    else:
        cache.require_type(dtype, like=like)
    return named


def row_of_size(kind: Format, size: int, name: str) -> Row:
    """`name` is what has this head size."""
    if kind.has_block_scales and size % BLOCK_VALUES:
        raise ArgumentError(
            f"{name} is {size}, and kv_format {kind.name} needs a multiple of {BLOCK_VALUES}: "
            "pad the heads with zeros, or use fp8."
        )
    return Row(kind, size)


def stored_row(cache: ArrayLayout, kind: Format) -> Row:
    """The row that the cache's last axis holds."""
    width = cache.shape[-1]
    if not kind.has_block_scales:
        return Row(kind, width)
    if width % kind.block_bytes:
        raise ArgumentError(
            f"{cache.name} has {width} bytes in its last axis, which is not a whole number of {kind.name} "
            f"blocks: each holds {BLOCK_VALUES} values in {kind.block_bytes} bytes."
        )
    return Row(kind, width // kind.block_bytes * BLOCK_VALUES)


def require_row(cache: ArrayLayout, row: Row) -> None:
    """Explains a wrong byte count. Other wrong shapes are left to the general check."""
    if row.format.has_block_scales and cache.shape and cache.shape[-1] != row.nbytes:
        raise ArgumentError(
            f"{cache.name} has {cache.shape[-1]} bytes in its last axis, and a head of {row.size} in "
            f"{row.format.name} takes {row.nbytes}: check kv_format and the head size."
        )


def unless_plain(k: Row, v: Row) -> tuple[Row, Row] | None:
    return (k, v) if k.format or v.format else None


def check_scale_arrays(arrays: Mapping[str, ArrayLayout], batch: int, kv_heads: int) -> dict[str, Strides]:
    """The batch and head strides of each scale that is an array."""
    strides = {}
    for name in SCALE_NAMES:
        if scale := arrays.get(name):
            shape = scale.require_type("float32").padded_to(2).shape
            if len(shape) > 2 or shape[0] not in (1, batch) or shape[1] not in (1, kv_heads):
                raise ArgumentError(
                    f"{name} has shape {list(scale.shape)} and must have one element, or be "
                    f"[kv heads = {kv_heads}] or [batch = {batch}, kv heads]."
                )
            strides[name] = scale.padded_to(2).strides
    return strides


def require_scales(rows: Sequence[Row], given: Sequence[bool]) -> None:
    """Of K and V, those in fp8 need a scale, and the others have no use for one."""
    for name, row, has_scale in zip(SCALE_NAMES, rows, given, strict=True):
        letter = name[0].upper()
        if row.format is Format.fp8 and not has_scale:
            raise ArgumentError(f"{letter} is fp8 and needs its scale: pass {name}=, which may be 1.0.")
        if row.format is not Format.fp8 and has_scale:
            raise ArgumentError(f"{name} is for an fp8 cache, and {letter} is not one: leave it out.")
