"""Turns any library's stream object into the driver's integer handle."""

from typing import Any

from ptxwheel.errors import ArgumentError, ArgumentTypeError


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
