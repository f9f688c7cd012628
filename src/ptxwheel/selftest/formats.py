"""fp16 and bf16 values held in float64, so that nothing here needs a NumPy type for bf16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TYPES = ("float16", "bfloat16")
_FRACTION_BITS = {"float16": 10, "bfloat16": 7}
_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}


def last_place(values: Array, dtype: str) -> Array:
    """The distance between neighbouring numbers of the type, at each value."""
    _, exponents = np.frexp(np.maximum(abs(values), _SMALLEST_NORMAL[dtype]))
    spacing: Array = np.ldexp(1.0, exponents - 1 - _FRACTION_BITS[dtype])
    return spacing


def rounded(values: Array, dtype: str) -> Array:
    """To the nearest number of the type, ties to even. Finite values must be in the type's range."""
    spacing = last_place(values, dtype)
    result: Array = np.rint(values / spacing) * spacing
    return result


def encode(values: Array, dtype: str) -> bytes:
    if dtype == "bfloat16":  # the upper half of a float32
        return (rounded(values, dtype).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype).tobytes()


def decode(data: bytes, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.frombuffer(data, dtype).astype(np.float64)
