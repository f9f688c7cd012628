"""The element types and swizzles of a tensor map, numbered as the CUDA driver numbers them."""

from ptxwheel.errors import ArgumentError

# A copy does not look at values, so a type that the driver lacks goes as another of its size.
_ELEMENT_TYPES = {
    "uint8": 0, "uint16": 1, "uint32": 2, "int32": 3, "uint64": 4, "int64": 5, "float16": 6, "float32": 7,
    "float64": 8, "bfloat16": 9, "int8": 0, "int16": 1, "float8_e4m3fn": 0, "float8_e5m2": 0,
}  # fmt: skip
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


def element_type_code(dtype: str) -> int:
    if dtype not in _ELEMENT_TYPES:
        raise ArgumentError(f"A tensor map's dtype is one of {', '.join(_ELEMENT_TYPES)}, not {dtype!r}.")
    return _ELEMENT_TYPES[dtype]


def swizzle_code(swizzle: int) -> int:
    if swizzle not in _SWIZZLES:
        raise ArgumentError(f"A tensor map's swizzle is 0, 32, 64 or 128 bytes, not {swizzle!r}.")
    return _SWIZZLES[swizzle]
