"""Orders one stream after another, inside and outside a graph capture. A stream is its integer handle."""

from typing import Any

from ptxwheel.driver.api import call, cuda, failure
from ptxwheel.driver.context import in_context

LEGACY_STREAM = 1  # the explicit name of stream 0
PER_THREAD_STREAM = 2  # a different stream in each thread

# Waiting for a captured stream pulls a stream into the capture, and the capture can only end once that stream
# has been waited for in turn. This maps each stream that `order` has pulled in to the one that it waited for.
_pulled_in: dict[int, int] = {}


def same_stream(first: int, second: int) -> bool:
    return (first or LEGACY_STREAM) == (second or LEGACY_STREAM)


def is_capturing(device: int, stream: int) -> bool:
    """Whether work on the stream would go into a graph or, on the default stream, would break a capture."""
    status, capture = in_context(device, cuda().cuStreamIsCapturing, stream)
    if status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" if status else int(capture):
        return True
    if status:
        raise failure(status, f"using stream {stream:#x}")
    _pulled_in.pop(stream, None)
    return False


def record_event(stream: int) -> Any:
    """Return a new event of the current context, which follows all the work now on the stream."""
    cu = cuda()
    event = call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    (status,) = cu.cuEventRecord(event, stream)
    if status:
        cu.cuEventDestroy(event)
        raise failure(status, f"using stream {stream:#x}")
    return event


def order(device: int, *, first: int, then: int) -> None:
    """Make later work on `then` wait, on the GPU, for the work now on `first`."""
    if not same_stream(first, then):
        in_context(device, _order, device, first, then)


def _order(device: int, first: int, then: int) -> None:
    # The default stream is never part of a graph.
    first_is_captured = not same_stream(first, 0) and is_capturing(device, first)
    then_is_captured = is_capturing(device, then)
    if then_is_captured and not first_is_captured:
        return  # a graph cannot wait for work outside it
    cu, event = cuda(), record_event(first)
    try:
        call(cu.cuStreamWaitEvent, then, event, 0)
    finally:
        cu.cuEventDestroy(event)
    if first_is_captured and not then_is_captured:
        _pulled_in[then] = first


def rejoin_capture(device: int, stream: int) -> None:
    """If `order` has pulled the stream into a capture, make the capture wait for the work now on it."""
    if (origin := _pulled_in.get(stream)) is not None:
        order(device, first=stream, then=origin)
