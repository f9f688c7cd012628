"""Converts Python values to the bytes of a kernel's parameters, according to its signature."""

import ctypes
import numbers
import struct
import sys
from contextvars import ContextVar
from typing import Any

from ptxwheel import arrays
from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.ptx.signatures import Parameter

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_COMPLEX_AS_VECTOR = {"complex64": "float2", "complex128": "double2"}  # as cuComplex.h defines them

writes_are_listed = ContextVar("writes_are_listed", default=False)
"""True inside an operator that lists what it writes, which says more than a missing `const` does."""


def is_array_for(parameter: Parameter, value: object) -> bool:
    """Whether the value is an array whose address the parameter takes."""
    return _takes_pointer(parameter) and _is_array(value)


def check_element_type(dtype: str, declared: SourceParameter, name: str) -> None:
    """Refuse an array of this type unless the parameter is a pointer that suits it."""
    if not ("*" in declared.type or "&" in declared.type):
        raise ArgumentTypeError(f"{name} is an array, but the kernel declares {declared.type}: pass a number")
    if declared.element not in (None, dtype) and _COMPLEX_AS_VECTOR.get(dtype, "?") not in declared.type:
        raise ArgumentTypeError(
            f"{name} is an array of {dtype}, but the kernel declares {declared.type}: "
            f"convert it to {declared.element}"
        )


def may_write(declared: SourceParameter) -> bool:
    """Whether the parameter is anything but a pointer or a reference to `const`.

    The type has the demangler's spelling, with `const` after what it qualifies, apart from "const T*".
    """
    pointee = declared.type.replace("&", "*").rpartition("*")[0]
    if pointee.startswith("const ") and "*" not in pointee:
        return False
    return "const" not in pointee.rpartition("*")[2].rpartition(">")[2].split()


def _takes_pointer(parameter: Parameter) -> bool:
    return parameter.kind == "integer" and parameter.size == 8


def _is_array(value: object) -> bool:
    return not isinstance(value, (int, float, _numpy_type("generic"))) and arrays.is_array(value)


def encode(value: object, parameter: Parameter, name: str) -> bytes:
    """The bytes of a value that is passed by copy."""
    if parameter.kind == "struct":
        return _encode_struct(value, parameter.size, name)
    number = 0 if value is None and _takes_pointer(parameter) else _plain_number(value)
    bits = 8 * parameter.size
    if parameter.kind == "float":
        if number is None:
            raise _wrong_type(value, name, f"a {bits}-bit float")
        try:
            return struct.pack(_FLOAT_FORMATS[parameter.size], float(number))
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a {bits}-bit float") from None
    if not isinstance(number, int):
        wanted = (
            "a GPU array or a 64-bit integer" if _takes_pointer(parameter) else f"an integer of {bits} bits"
        )
        raise _wrong_type(value, name, wanted)
    # PTX does not say whether it is signed, so either range will do.
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise ArgumentError(f"{name} is {number}, which does not fit in {bits} bits")
    return number.to_bytes(parameter.size, "little", signed=number < 0)


def _numpy_type(name: str) -> Any:
    return getattr(sys.modules.get("numpy"), name, ())


def _plain_number(value: Any) -> int | float | None:
    if isinstance(value, int | float):
        return value
    if isinstance(value, ctypes.c_void_p):
        return value.value or 0
    if isinstance(value, ctypes._SimpleCData):
        value = value.value
    elif isinstance(value, _numpy_type("generic")):
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _encode_struct(value: Any, size: int, name: str) -> bytes:
    is_record = isinstance(value, _numpy_type("ndarray")) and value.dtype.names and value.size == 1
    if is_record or isinstance(value, _numpy_type("generic")):
        data: bytes = value.tobytes()
    elif isinstance(value, bytes | bytearray | memoryview | ctypes.Structure | ctypes.Union | ctypes.Array):
        data = bytes(value)
    else:
        wanted = f"a struct of {size} bytes: pass a NumPy record or scalar, a ctypes structure or bytes"
        if size == 2:
            wanted += ", such as numpy.float16(x) for a __half"
        raise _wrong_type(value, name, wanted)
    if len(data) != size:
        raise ArgumentError(
            f"{name} has {len(data)} bytes, but the kernel takes a struct of {size}: "
            f"compare their fields and padding (a NumPy dtype needs align=True)"
        )
    return data


def _wrong_type(value: object, name: str, wanted: str) -> ArgumentTypeError:
    given = "an array" if _is_array(value) else f"of type {type(value).__name__}"
    return ArgumentTypeError(f"{name} is {given}, but the kernel takes {wanted}")
