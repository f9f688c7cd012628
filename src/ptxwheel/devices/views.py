"""Arrays and streams as the rest of ptxwheel sees them, whichever library and device they belong to."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptxwheel.errors import ArgumentError, ArgumentTypeError

ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "complex64": 8,
    "complex128": 16,
}


class ArrayView(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str  # NumPy's name for it, or "bfloat16"
    device: int
    owner: object  # keeps the memory alive


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * max(shape[axis], 1)
    return tuple(strides)


def byte_count(shape: Sequence[int], dtype: str) -> int:
    return math.prod(shape) * ITEM_SIZES[dtype]


def element_strides(byte_strides: Sequence[int], item_size: int, name: str) -> tuple[int, ...]:
    if any(stride % item_size for stride in byte_strides):
        raise ArgumentError(
            f"{name} has strides of {tuple(byte_strides)} bytes, which are not whole elements: copy it"
        )
    return tuple(stride // item_size for stride in byte_strides)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether a value is of a library's class, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    """Whether some device knows the value's kind. A scope may still refuse it for where it is."""
    return (
        is_instance(value, "jax", "Array")
        or hasattr(value, "__dlpack_device__")
        or hasattr(value, "__cuda_array_interface__")
    )


def is_host_array(array: Any) -> bool:
    return array.is_cpu if is_instance(array, "torch", "Tensor") else is_instance(array, "numpy", "ndarray")


def host_array_error(name: str, where: str) -> ArgumentError:
    message = f"{name} is in {where} memory, not on an NVIDIA GPU: move it there first"
    if where == "host":
        message += ', or run on the CPU device with PTXWHEEL_DEVICE=cpu or load_kernel(..., device="cpu")'
        message += ", or on Vulkan with PTXWHEEL_DEVICE=vulkan"
    return ArgumentError(message)


def stream_handle(stream: Any) -> int:
    """Takes a handle, a stream of torch, CuPy, Numba or cuda-bindings, or any with `__cuda_stream__`."""
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif type(stream).__name__ in ("Stream", "CUstream", "cudaStream_t") and hasattr(stream, "__int__"):
        handle = int(stream)
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise ArgumentTypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    if not 0 <= handle < 2**64:
        raise ArgumentError(f"stream is {handle}, which is no stream's handle")
    return handle
