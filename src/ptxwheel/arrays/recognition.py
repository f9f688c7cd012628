"""Tells which library an array belongs to, without importing any."""

import sys

from ptxwheel.arrays import libraries
from ptxwheel.arrays.device_array import DeviceArray
from ptxwheel.arrays.libraries import Library
from ptxwheel.arrays.torch_tensors import is_tensor, torch_library
from ptxwheel.errors import ArgumentTypeError

by_type: dict[type, Library] = {DeviceArray: libraries.Own()}
_DLPACK, _CUDA_ARRAY_INTERFACE = Library(), libraries.CudaArrayInterface()


def library_of(array: object) -> Library | None:
    kind = type(array)
    if kind in by_type:
        return by_type[kind]
    if is_tensor(array):
        return by_type.setdefault(kind, torch_library(array))
    if isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return by_type.setdefault(kind, libraries.CuPy())
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        return by_type.setdefault(kind, libraries.Jax())
    if getattr(kind, "__cuda_ndarray__", False) and "numba.cuda" in sys.modules:
        return by_type.setdefault(kind, libraries.Numba())
    if hasattr(array, "__dlpack_device__"):
        return _DLPACK
    return _CUDA_ARRAY_INTERFACE if hasattr(array, "__cuda_array_interface__") else None


def require_library(array: object, name: str) -> Library:
    library = library_of(array)
    if library is None:
        raise ArgumentTypeError(
            f"{name} must be a GPU array (torch, CuPy, JAX, Numba, or any with __dlpack__ or "
            f"__cuda_array_interface__), not {type(array).__name__}"
        )
    return library


def is_array(value: object) -> bool:
    """Whether `scope_for` knows the value's kind. It may still refuse one that is in host memory."""
    return library_of(value) is not None
