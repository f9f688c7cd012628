"""The GPU's own time for some launches."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context

_SAMPLES = 5
_SAMPLE_SECONDS = 0.002  # long enough that starting and awaiting a sample hardly count
_MOST_REPLAYS = 100


def seconds_on_gpu(device: int, enqueue: Callable[[int], None]) -> float:
    """The least time that the GPU takes for the work that `enqueue` puts on the stream that it is given.

    The work is captured into a graph and replayed, so the host's time to launch it does not count.
    """
    return in_context(device, _time_graph, enqueue)


def _time_graph(enqueue: Callable[[int], None]) -> float:
    cu = cuda()
    with ExitStack() as cleanup:
        stream = call(cu.cuStreamCreate, 0)
        cleanup.callback(cu.cuStreamDestroy, stream)
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue(int(stream))
        finally:
            graph = call(cu.cuStreamEndCapture, stream)
            cleanup.callback(cu.cuGraphDestroy, graph)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        cleanup.callback(cu.cuGraphExecDestroy, executable)
        _replay(executable, stream, 1)  # the first replay also uploads the graph
        replays = min(math.ceil(_SAMPLE_SECONDS / _replay(executable, stream, 1)), _MOST_REPLAYS)
        return min(_replay(executable, stream, replays) for _ in range(_SAMPLES)) / replays


def _replay(executable: Any, stream: Any, times: int) -> float:
    cu, started = cuda(), time.perf_counter()
    for _ in range(times):
        call(cu.cuGraphLaunch, executable, stream)
    call(cu.cuStreamSynchronize, stream)
    return time.perf_counter() - started
