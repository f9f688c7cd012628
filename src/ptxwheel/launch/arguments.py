"""Converts Python values to the bytes of a kernel's parameters, according to its signature."""

import ctypes
import numbers
import struct
import sys
from contextvars import ContextVar
from typing import Any

from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel.devices.views import ITEM_SIZES, is_array
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.ptx.signatures import Parameter

_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_COMPLEX_AS_VECTOR = {"complex64": "float2", "complex128": "double2"}  # as cuComplex.h defines them
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
_BYTES = "uint8"
_SIGNED = frozenset(("signed char", "short", "int", "long", "long long"))
_NUMBERS_AS_STRUCTS = {"__half": "float16", "__nv_bfloat16": "bfloat16"}

writes_are_listed = ContextVar("writes_are_listed", default=False)
"""True inside an operator that lists what it writes, which says more than a missing `const` does."""


def is_array_for(parameter: Parameter, value: object) -> bool:
    """Whether the value is an array whose address the parameter takes."""
    return _takes_pointer(parameter) and _is_array(value)


def check_element_type(dtype: str, declared: SourceParameter, name: str, *, exactly: bool) -> None:
    """Refuse an array whose elements the kernel would misread.

    Unless `exactly`, raw bytes suit everything, integers may differ in sign, and an integer takes an address.
    """
    element = declared.element
    if exactly and not ("*" in declared.type or "&" in declared.type):
        raise ArgumentTypeError(f"{name} is an array, but the kernel declares {declared.type}: pass a number")
    if element is None or element == dtype or _COMPLEX_AS_VECTOR.get(dtype, "?") in declared.type:
        return
    if not exactly and (
        _BYTES in (dtype, element)
        or dtype not in ITEM_SIZES  # such as records
        or dtype.removeprefix("u") == element.removeprefix("u")
        or _COMPLEX_PARTS.get(dtype) == element
    ):
        return
    remedy = "" if exactly else f". To have its bytes read as they are, pass a view of it as {_BYTES}"
    raise ArgumentTypeError(
        f"{name} is an array of {dtype}, but the kernel declares {declared.type}: "
        f"convert it to {element}{remedy}"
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
    return not isinstance(value, (int, float, _numpy_type("generic"))) and is_array(value)


def encode(value: Any, parameter: Parameter, name: str, declared_type: str = "") -> bytes:
    """The bytes of a value that is passed by copy. `declared_type` is the source's, where that is known."""
    if parameter.kind == "struct":
        wanted = _NUMBERS_AS_STRUCTS.get(declared_type)
        if (
            wanted
            and isinstance(value, _numpy_type("generic"))
            and value.dtype.name not in (wanted, "uint16")
        ):
            raise ArgumentTypeError(
                f"{name} is a {value.dtype.name}, but the kernel declares {declared_type}: "
                f"convert it to {wanted}"
            )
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
        takes = (
            "a GPU array or a 64-bit integer" if _takes_pointer(parameter) else f"an integer of {bits} bits"
        )
        raise _wrong_type(value, name, takes)
    # PTX does not say whether it is signed, so either range will do.
    if not -(1 << bits - 1) <= number < 1 << bits:
        raise ArgumentError(f"{name} is {number}, which does not fit in {bits} bits")
    if (declared_type in _SIGNED and number >> bits - 1 > 0) or (declared_type == "bool" and number >> 1):
        raise ArgumentError(f"{name} is {number}, which the kernel's {declared_type} cannot hold")
    if number < 0 and declared_type.startswith("unsigned "):
        raise ArgumentError(
            f"{name} is {number}, but the kernel declares {declared_type}: "
            f"if you mean those bits, pass {number + (1 << bits):#x}"
        )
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
