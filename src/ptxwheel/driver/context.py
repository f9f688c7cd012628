"""Changes the calling thread's context or capture mode for one piece of work, and always changes it back.

These take a function instead of being `with` blocks because of Ctrl-C. Python raises KeyboardInterrupt on
entering a Python function, which could be `__exit__`, and after any call. So each `finally` below starts
with the one C call that restores the state, and that call is right whether or not the change was made.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

from ptxwheel.driver import devices
from ptxwheel.driver.api import c_function, call, creation_lock, cuda

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_primary: dict[int, Any] = {}


def in_context(device: int, work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call `work` with a context of the device current.

    That is the thread's own context if it is on the device. Otherwise it is the primary context, which torch,
    CuPy, JAX and Numba all use.
    """
    cu = cuda()
    status, current = cu.cuCtxGetDevice()
    if not status and int(current) == device and not cu.cuCtxGetId(None)[0]:
        return work(*arguments)
    before, primary = call(cu.cuCtxGetCurrent), _primary_context(device)
    try:
        call(cu.cuCtxSetCurrent, primary)
        return work(*arguments)
    finally:
        cu.cuCtxSetCurrent(before)


def context_id() -> int:
    """Identify the current context. The driver reuses a context's handle after a reset, but never its ID."""
    return int(call(cuda().cuCtxGetId, None))


def _primary_context(device: int) -> Any:
    cu = cuda()
    if device not in _primary or cu.cuCtxGetId(_primary[device])[0]:  # it fails after a device reset
        with creation_lock:
            _primary[device] = outside_capture(
                call, cu.cuDevicePrimaryCtxRetain, devices.device(device).index
            )
    return _primary[device]


def outside_capture(work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call `work`, which is no part of any graph, without disturbing a stream that is being captured."""
    exchange = c_function("cuThreadExchangeStreamCaptureMode", ctypes.POINTER(ctypes.c_int))
    mode = ctypes.c_int(_RELAXED)
    try:
        exchange(mode)
        return work(*arguments)
    finally:
        if mode.value != _RELAXED:
            exchange(mode)


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Allow calls that are no part of a graph, such as loading a module, while a stream is captured."""
    cu = cuda()
    exchange = cu.cuThreadExchangeStreamCaptureMode
    previous = call(exchange, cu.CUstreamCaptureMode(_RELAXED))
    try:
        yield
    finally:
        exchange(previous)
