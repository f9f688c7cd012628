"""Making a device's context current for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ptxwheel.driver import devices
from ptxwheel.driver.api import call, creation_lock, cuda

_primary: dict[int, Any] = {}


class Activation:
    """`with Activation(device) as context_id`: a context of that device is current inside the block.

    It is the thread's own context if that is on the device, else the primary one, which torch, CuPy, JAX
    and Numba all use. An ID is never reused, unlike a context's handle, so handles are kept by ID.
    """

    __slots__ = ("_device", "_pushed")

    def __init__(self, device: int) -> None:
        self._device = device
        self._pushed = False

    def __enter__(self) -> int:
        cu = cuda()
        status, current = cu.cuCtxGetDevice()
        if not status and int(current) == self._device:
            status, context_id = cu.cuCtxGetId(None)
            if not status:
                return int(context_id)
        context, context_id = _primary_context(self._device)
        call(cu.cuCtxPushCurrent, context)
        self._pushed = True
        return context_id

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            cuda().cuCtxPopCurrent()


def _primary_context(device: int) -> tuple[Any, int]:
    cu = cuda()
    if device in _primary:
        status, context_id = cu.cuCtxGetId(_primary[device])
        if not status:  # it fails after a device reset
            return _primary[device], int(context_id)
    with creation_lock, relaxed_capture():
        context = _primary[device] = call(cu.cuDevicePrimaryCtxRetain, devices.device(device).index)
    return context, int(call(cu.cuCtxGetId, context))


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Allow calls that are no part of a graph, such as loading a module, while a stream is captured."""
    cu = cuda()
    exchange = cu.cuThreadExchangeStreamCaptureMode
    previous = call(exchange, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        exchange(previous)
