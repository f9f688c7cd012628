"""Ordering one stream after another. A stream is its integer handle."""

from typing import Any

from ptxwheel.driver.api import call, cuda, failure
from ptxwheel.driver.context import Activation

LEGACY_STREAM = 1  # the explicit name of stream 0


def same_stream(first: int, second: int) -> bool:
    return (first or LEGACY_STREAM) == (second or LEGACY_STREAM)


def is_capturing(device: int, stream: int) -> bool:
    """Whether work on the stream would go into a graph, or, on the default stream, break a capture."""
    with Activation(device):
        status, capture = cuda().cuStreamIsCapturing(stream)
    if not status:
        return bool(int(capture))
    if status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
        return True
    raise failure(status, f"using stream {stream:#x}")


def record_event(stream: int) -> Any:
    """A new event in the current context, after all that is now in the stream."""
    cu = cuda()
    event = call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    (status,) = cu.cuEventRecord(event, stream)
    if status:
        cu.cuEventDestroy(event)
        raise failure(status, f"using stream {stream:#x}")
    return event


def order(device: int, *, first: int, then: int) -> None:
    """Make later work on `then` wait, on the GPU, for the work now on `first`."""
    if same_stream(first, then):
        return
    cu = cuda()
    with Activation(device):
        # A graph cannot wait for work outside it, and the default stream is never part of one.
        outside = same_stream(first, 0) or not is_capturing(device, first)
        if outside and is_capturing(device, then):
            return
        event = record_event(first)
        try:
            call(cu.cuStreamWaitEvent, then, event, 0)
        finally:
            cu.cuEventDestroy(event)
