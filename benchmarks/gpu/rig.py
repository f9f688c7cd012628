"""All that the suites need of a GPU: kernels, clocks, and fresh processes."""

import gc
import os
import statistics
import subprocess
import time
from contextlib import suppress
from unittest import mock

import torch

import ptxwheel
from benchmarks.gpu.reader import Reader
from benchmarks.gpu.supervisor import EVERY_PEER, Accountable, guarded, new_process


def environment(**settings):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in settings.items()})


class Rig(Accountable):
    device = "cuda"

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def release_memory(self):
        gc.collect()
        torch.cuda.empty_cache()

    def describe(self):
        driver = "unknown"
        with suppress(OSError, subprocess.CalledProcessError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            driver = subprocess.check_output(query, text=True).split()[0]
        return {
            "GPU": self.kernel().properties.name,
            "driver": driver,
            "ptxwheel": f"{ptxwheel.__version__}, target {self.kernel().target}, in {ptxwheel.__path__[0]}",
            "torch": torch.__version__,
            "cuDNN": torch.backends.cudnn.version(),
            "method": f"bf16, random data, medians of {self.samples} samples taken in turn",
        }

    def random(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def kernel(self, target=None):
        with environment(**{"PTXWHEEL_TARGET": target} if target else {}):
            return ptxwheel.load_kernel("fattn")

    def reader(self):
        return Reader(torch.cuda.current_device(), self.device)

    def compile(self, function):
        torch.compiler.reset()  # or the limit on recompiles would leave later shapes uncompiled
        return torch.compile(function, dynamic=False, fullgraph=True)

    def synchronize(self):
        torch.cuda.synchronize()

    def graphed(self, contender, call):
        """A function that replays the call from a CUDA graph. It has run once."""
        with self.running(contender):
            replay = self._capture(call)
            replay()
        return replay

    def _capture(self, call):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries make their per-stream workspace on first use
            call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            call()
        return graph.replay

    def seconds(self, calls):
        """The median time of each call. They take turns, so that all meet the same clocks and heat."""
        with self.running(EVERY_PEER):
            return self._time_in_turns(calls)

    def _time_in_turns(self, calls):
        events = {name: [] for name in calls}
        time.sleep(0.3)
        reported = time.monotonic()
        for _ in range(1 + self.samples):
            if time.monotonic() - reported > 5:  # many slow samples are no hang
                self.blame(EVERY_PEER)
                reported = time.monotonic()
            for name, call in calls.items():
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                call()
                end.record()
                events[name].append((start, end))
        self.synchronize()
        return {
            name: statistics.median(start.elapsed_time(end) for start, end in pairs[1:]) / 1e3
            for name, pairs in events.items()
        }

    def extra_bytes(self, call):
        """The most device memory that the call holds beyond its result."""
        torch.cuda.reset_peak_memory_stats()
        result = call()
        stats = torch.cuda.memory_stats()
        del result
        return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]

    def in_fresh_process(self, function, *arguments):
        self.release_memory()
        with new_process() as process:
            return process.submit(guarded, function, self, *arguments).result()
