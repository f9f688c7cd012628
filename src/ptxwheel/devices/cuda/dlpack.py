"""Reads and makes DLPack capsules.

This is done by hand because the libraries that read a GPU capsule (CuPy, cuda.core, tvm-ffi) are large binary
packages, NumPy refuses any that is not in host memory, and all that we need is a few fields of a stable C
struct. For making one, see `export`.
"""

import ctypes
import importlib
from typing import Any

from ptxwheel.devices.views import ITEM_SIZES, ArrayView, contiguous_strides
from ptxwheel.errors import ArgumentTypeError

CUDA, CUDA_MANAGED = 2, 13
_READ_ONLY, _COPIED = 1, 2  # flags
_KINDS = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_KINDS |= {"float8_e4m3fn": 10, "float8_e5m": 12}
_CODES = {name: (_KINDS[name.rstrip("0123456789")], 8 * size) for name, size in ITEM_SIZES.items()}
_NAMES = {code: name for name, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, as those on ctypes.pythonapi are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, bool]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(address)
        if (major := managed.version[0]) > 1:  # another major version may lay the struct out differently
            raise BufferError(f"it came as DLPack {major}, and ptxwheel reads DLPack 1")
        # What a kernel wrote to a copy would be lost.
        return managed.tensor, bool(managed.flags & (_READ_ONLY | _COPIED))
    if name != b"dltensor":
        raise BufferError(f"its capsule is named {name!r}, so it is used up or holds no tensor")
    return _Tensor.from_address(address), False


def read(array: Any, name: str, stream: int) -> tuple[ArrayView, bool]:
    """Return an array's view and whether it is read-only. It is ready on `stream`, unless that is -1.

    The view's owner is the capsule. It is never marked as consumed, so dropping it frees the export.
    """
    try:
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = array.__dlpack__(stream=stream)
        tensor, read_only = _open(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} cannot be shared through DLPack: {error}") from error
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous_strides(shape)
    known = _NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    dtype = known or f"DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits"
    return ArrayView(
        tensor.data + tensor.byte_offset, shape, strides, dtype, tensor.device, capsule
    ), read_only


class _HostDisguise:
    """Presents GPU memory to NumPy as a host array, which must never be read."""

    def __init__(self, view: ArrayView) -> None:
        self.owner = view.owner
        size = ITEM_SIZES[view.dtype]
        self.__array_interface__ = {
            "version": 3,
            "data": (view.pointer, False),
            "shape": view.shape,
            "typestr": "<c16" if size == 16 else f"<u{size}",
        }


def export(view: ArrayView, max_version: tuple[int, int] | None) -> object:
    """A capsule for a contiguous view.

    A capsule's deleter runs on any thread, while an exception unwinds, or after Python has exited, which
    a ctypes callback does not survive. So NumPy makes the capsule, for an array that nobody reads, and we
    put in the true device and type.
    """
    try:
        numpy = importlib.import_module("numpy")
    except ImportError as error:
        raise BufferError(
            "exporting through DLPack needs NumPy; __cuda_array_interface__ does not"
        ) from error
    disguised = numpy.asarray(_HostDisguise(view))
    try:
        capsule = disguised.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy before 2.1
        capsule = disguised.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device = CUDA, view.device
    tensor.code, tensor.bits = _CODES[view.dtype]
    return capsule
