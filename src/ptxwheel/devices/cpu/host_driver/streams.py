"""The emulated driver's streams and events, and their capture into graphs."""

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ptxwheel.devices.cpu.host_driver.handles import Handles, has_no_effect, new_handle, require, takes
from ptxwheel.devices.host_code import Status, StatusError, put
from ptxwheel.errors import KernelFault

Work = Callable[[], object]

_LAST_DEFAULT_STREAM = 2  # null, the legacy one, and the thread's own
_NO_TIMING = 2


@dataclass
class Graph:
    nodes: dict[int, Work] = field(default_factory=dict)
    """By handle. A node is added after those that it depends on, so they run in this order."""
    is_spoilt: bool = False


@dataclass
class _Stream:
    flags: int = 0
    priority: int = 0
    capture: Graph | None = None


@dataclass
class _Event:
    flags: int
    seconds: float | None = None
    capture: Graph | None = None


class Streams:
    def __init__(self) -> None:
        self._streams: Handles[_Stream] = Handles("stream")
        self._events: Handles[_Event] = Handles("event")
        self.graphs: Handles[Graph] = Handles("graph")
        self._defaults = [_Stream() for _ in range(_LAST_DEFAULT_STREAM + 1)]
        self._thread = threading.local()

    def enqueue(self, stream: int, work: Work) -> None:
        if graph := self._stream(stream).capture:
            graph.nodes[new_handle()] = work
        else:
            self._run(work)

    def recorded(self, enqueue: Callable[[int], None]) -> Work:
        """The work that `enqueue` puts on the stream that it is given, undone."""
        stream = self._streams.add(_Stream(capture=(graph := Graph())))
        try:
            enqueue(stream)
        finally:
            self._streams.remove(stream)
        return next(iter(graph.nodes.values()), lambda: None)

    def is_capturing(self, stream: int) -> bool:
        return self._stream(stream).capture is not None

    def forget_fault(self) -> None:
        self._thread.fault = None

    def report_fault(self) -> None:
        """A GPU reports a kernel's fault where the host next waits, and programs check only there."""
        fault, self._thread.fault = getattr(self._thread, "fault", None), None
        if fault:
            raise StatusError(fault, "a kernel failed")

    def _run(self, work: Work) -> None:
        try:
            work()
        except KernelFault as fault:
            self._thread.fault = Status.of_fault(fault)
            raise

    def _stream(self, handle: int) -> _Stream:
        return self._defaults[handle] if handle <= _LAST_DEFAULT_STREAM else self._streams[handle]

    def _wait_for(self, capture: Graph | None) -> None:
        if capture:
            capture.is_spoilt = True
            raise StatusError(Status.STREAM_CAPTURE_UNSUPPORTED, "the host cannot wait during a capture")
        self.report_fault()

    cuStreamSetAttribute = cuStreamAttachMemAsync = has_no_effect

    @takes("")
    def cuCtxSynchronize(self) -> None:
        streams = [*self._defaults, *self._streams.all()]
        self._wait_for(next((each.capture for each in streams if each.capture), None))

    @takes("p")
    def cuStreamSynchronize(self, stream: int) -> None:
        self._wait_for(self._stream(stream).capture)

    cuStreamQuery = cuStreamSynchronize

    @takes("pu")
    def cuStreamCreate(self, stream: int, flags: int) -> None:
        self.cuStreamCreateWithPriority(stream, flags, 0)

    @takes("pui")
    def cuStreamCreateWithPriority(self, stream: int, flags: int, priority: int) -> None:
        put(stream, self._streams.add(_Stream(flags, priority)), 8)

    @takes("p")
    def cuStreamDestroy(self, stream: int) -> None:
        self._streams.remove(stream)

    @takes("pp")
    def cuStreamGetFlags(self, stream: int, flags: int) -> None:
        put(flags, self._stream(stream).flags)

    @takes("pp")
    def cuStreamGetPriority(self, stream: int, priority: int) -> None:
        put(priority, self._stream(stream).priority)

    @takes("pp")
    def cuStreamGetId(self, stream: int, number: int) -> None:
        self._stream(stream)
        put(number, stream, 8)

    @takes("ppu")
    def cuStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        waiting = self._stream(stream)
        waiting.capture = waiting.capture or self._events[event].capture

    @takes("ppp")
    def cuLaunchHostFunc(self, stream: int, function: int, data: int) -> None:
        self.enqueue(stream, lambda: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(data))

    @takes("pppu")
    def cuStreamAddCallback(self, stream: int, function: int, data: int, flags: int) -> None:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        require(not self.is_capturing(stream), "a graph has no callbacks", Status.STREAM_CAPTURE_UNSUPPORTED)
        prototype(function)(stream, getattr(self._thread, "fault", None) or 0, data)

    @takes("pu")
    def cuEventCreate(self, event: int, flags: int) -> None:
        put(event, self._events.add(_Event(flags)), 8)

    @takes("p")
    def cuEventDestroy(self, event: int) -> None:
        self._events.remove(event)

    @takes("pp")
    def cuEventRecord(self, event: int, stream: int) -> None:
        recorded = self._events[event]
        recorded.capture = self._stream(stream).capture
        self.enqueue(stream, lambda: setattr(recorded, "seconds", time.perf_counter()))

    cuEventRecordWithFlags = cuEventRecord

    @takes("p")
    def cuEventSynchronize(self, event: int) -> None:
        self._wait_for(self._events[event].capture)

    cuEventQuery = cuEventSynchronize

    @takes("ppp")
    def cuEventElapsedTime(self, milliseconds: int, start: int, end: int) -> None:
        """It is the emulator's time, which says nothing of a GPU's."""
        first, last = self._events[start], self._events[end]
        if first.seconds is None or last.seconds is None or (first.flags | last.flags) & _NO_TIMING:
            raise StatusError(Status.INVALID_HANDLE, "an event has no time")
        ctypes.c_float.from_address(milliseconds).value = (last.seconds - first.seconds) * 1e3

    @takes("p")
    def cuThreadExchangeStreamCaptureMode(self, mode: int) -> None:
        place = ctypes.c_int.from_address(mode)
        place.value, self._thread.mode = getattr(self._thread, "mode", 0), place.value

    @takes("pi")
    def cuStreamBeginCapture(self, stream: int, mode: int) -> None:
        require(stream > 1, "the legacy stream cannot be captured", Status.STREAM_CAPTURE_UNSUPPORTED)
        require(not self.is_capturing(stream), "the stream is being captured", Status.ILLEGAL_STATE)
        self._stream(stream).capture = Graph()

    @takes("pp")
    def cuStreamIsCapturing(self, stream: int, status: int) -> None:
        graph = self._stream(stream).capture
        put(status, 1 + graph.is_spoilt if graph else 0)

    @takes("ppp")
    def cuStreamGetCaptureInfo(self, stream: int, status: int, number: int) -> None:
        self.cuStreamIsCapturing(stream, status)
        if number:
            put(number, id(self._stream(stream).capture), 8)

    @takes("pp")
    def cuStreamEndCapture(self, stream: int, result: int) -> None:
        graph = self._stream(stream).capture
        if graph is None:
            raise StatusError(Status.ILLEGAL_STATE, "the stream is not being captured")
        members: list[_Stream | _Event] = [*self._defaults, *self._streams.all(), *self._events.all()]
        for each in members:
            if each.capture is graph:
                each.capture = None
        put(result, 0 if graph.is_spoilt else self.graphs.add(graph), 8)
        require(not graph.is_spoilt, "a call spoilt the capture", Status.STREAM_CAPTURE_INVALIDATED)
