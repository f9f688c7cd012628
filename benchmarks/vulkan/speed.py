"""fattn beside ggml's Vulkan attention on one device. Each runs in a process of its own, with empty caches.

A time runs from the call until the result is ready, with the tensors on the device. On a GPU it is wall time.
On a software driver it is processor time, and ggml's leaves out the calling thread, which spins as it waits.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import ptxwheel.vulkan
from benchmarks.measuring import run_parts
from benchmarks.vulkan import WITHOUT_DRIVER_CACHES
from benchmarks.vulkan.cases import Case
from benchmarks.vulkan.ggml import Ggml, find_library
from ptxwheel import load_kernel
from ptxwheel.vulkan import adapters

LEAST_ON_SOFTWARE, LEAST_ON_GPU, LEAST_FOR_FIRST_CALL, LEAST_FOR_MASK = 3, 1, 10, 4
_SECONDS_A_ROUND = 0.2

# The cases for a software driver, and then those for a GPU.
PREFILL = (
    [Case("prefill", 512, 512, causal=True)],
    [Case("prefill", 4096, 4096, 32, 8, size, causal=True) for size in (64, 128, 256)],
)
DECODE = (
    [Case("decode", 1, 4096), Case("decode", 1, 4096, 32, 8)],
    [Case("decode", 1, keys, 32, 8) for keys in (4096, 32768)],
)
QUANTISED = tuple(
    [Case(f"{kind} decode", 1, keys, heads, kv_format=kind) for kind in ("q8_0", "q4_0")]
    for keys, heads in [(4096, 8), (32768, 32)]
)
# A window of 1/8 of the keys, less a tile for its ragged edges, leaves 1/8 of the 64 x 64 tiles visible.
MASKED = Case("window mask", 512, 4096, 2, 2, window=449), Case("window mask", 2048, 8192, 32, 8, window=961)


class Ours:
    def __init__(self, device):
        self._device = device

    def open(self):
        self._fattn = load_kernel("fattn", device=self._device)
        return self._fattn.properties.name

    def prepare(self, case, q, k, v):
        on_device = functools.partial(ptxwheel.vulkan.asarray, device=self._device)
        self._out = on_device(np.zeros_like(q))
        options = {"out": self._out, "causal": case.causal, "kv_format": case.kv_format}
        if case.window:
            options["mask"] = self._fattn.prepare_mask(on_device(case.visible()))
        self.run = functools.partial(self._fattn, *map(on_device, (q, k, v)), **options)

    def result(self):
        return np.asarray(self._out)


class _Worker:
    """What a contender's process does. It is in a class only to keep its state."""

    @classmethod
    def start(cls, make, is_software, spins):
        cls.contender, cls.name = make(), None
        cls.clock = time.process_time if is_software else time.perf_counter
        if is_software and spins:
            cls.clock = lambda: time.process_time() - time.thread_time()

    @classmethod
    def first_call(cls, case):
        """The seconds to the first result, with opening the device if that is not done, and its name."""
        inputs, started = case.inputs(), cls.clock()
        cls.name = cls.name or cls.contender.open()
        cls.contender.prepare(case, *inputs)
        cls.contender.run()
        seconds = cls.clock() - started
        case.check(cls.contender.result(), type(cls.contender).__name__)
        return seconds, cls.name

    @classmethod
    def round(cls):
        calls, started, deadline = 0, cls.clock(), time.perf_counter() + _SECONDS_A_ROUND
        while not calls or time.perf_counter() < deadline:
            cls.contender.run()
            calls += 1
        return (cls.clock() - started) / calls


class Process(ProcessPoolExecutor):
    """One contender. It starts at its first call, and checks each case's result before that is timed."""

    def __init__(self, options, is_ggml):
        self._adapter = adapter = _adapter(options.device)
        is_software = adapter.kind == adapters.SOFTWARE
        make = functools.partial(Ours, f"vulkan:{adapter.index}")
        if is_ggml:
            make = functools.partial(Ggml, options.ggml, adapter.index, is_software)
        super().__init__(1, multiprocessing.get_context("spawn"), _Worker.start, (make, is_software, is_ggml))

    def first_call(self, case):
        seconds, name = self.submit(_Worker.first_call, case).result()
        if name != self._adapter.name:
            sys.exit(f"A contender opened {name}, and not {self._adapter.name}.")
        return seconds


def _adapter(device):
    _, colon, number = device.partition(":")
    return adapters.choose(adapters.all_adapters(), int(number) if colon else None)


def _for_device(options, on_software, on_gpu):
    return on_software if _adapter(options.device).kind == adapters.SOFTWARE else on_gpu


def _medians(options, *pairs):
    """The seconds of each process on its case. They take turns, so that noise reaches all alike."""
    for process, case in pairs:
        process.first_call(case)
    rounds = [[process.submit(_Worker.round).result() for process, _ in pairs] for _ in range(options.rounds)]
    return map(statistics.median, zip(*rounds, strict=True))


def _beside_ggml(cases, options):
    least, targets = _for_device(options, LEAST_ON_SOFTWARE, LEAST_ON_GPU), {}
    with Process(options, False) as ours, Process(options, True) as ggml:
        for case in _for_device(options, *cases):
            if not options.ggml:
                print(f"{case}: {next(_medians(options, (ours, case))) * 1e3:.3f} ms", flush=True)
                continue
            own, peer = _medians(options, (ours, case), (ggml, case))
            print(f"{case}: {own * 1e3:.3f} ms, ggml {peer * 1e3:.3f} ms", flush=True)
            targets[f"{case}: {peer / own:.2f} times as fast as ggml, at least {least}"] = peer / own >= least
    return targets


def first(options):
    """Opening the device, compiling and one call, after the imports."""
    targets = {}
    for cases in (DECODE, PREFILL):
        case = _for_device(options, *cases)[0]
        with tempfile.TemporaryDirectory(dir=options.scratch) as empty:
            os.environ["PTXWHEEL_CACHE_DIR"] = empty
            with Process(options, False) as ours, Process(options, True) as ggml:
                own, peer = ours.first_call(case), options.ggml and ggml.first_call(case)
        os.environ["PTXWHEEL_CACHE_DIR"] = options.scratch
        print(f"first {case}: {own:.2f} s" + (f", ggml {peer:.2f} s" if peer else ""), flush=True)
        if peer:
            least = _for_device(options, LEAST_FOR_FIRST_CALL, LEAST_ON_GPU)
            targets[f"first {case}: {peer / own:.1f} times sooner, at least {least}"] = peer / own >= least
    return targets


def mask(options):
    """A prepared mask that hides seven eighths of the tiles, against no mask."""
    case = _for_device(options, *MASKED)
    with Process(options, False) as one, Process(options, False) as other:
        masked, plain = _medians(options, (one, case), (other, case._replace(window=0)))
    print(f"{case}: {masked * 1e3:.3f} ms, with no mask {plain * 1e3:.3f} ms", flush=True)
    claim = f"{case}: {plain / masked:.2f} times as fast as no mask, at least {LEAST_FOR_MASK}"
    return {claim: plain / masked >= LEAST_FOR_MASK}


def _library(prefix):
    if (library := find_library(prefix)) is None:
        raise argparse.ArgumentTypeError(f"{prefix} has no libggml-vulkan. conda-forge's llama.cpp has it.")
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="vulkan:0", help="default: vulkan:0")
    parser.add_argument(
        "--ggml", type=_library, metavar="PREFIX", help="llama.cpp's folder; without it, no peer"
    )
    parser.add_argument("--rounds", type=int, default=7, help="to take the median of (default: 7)")
    parts = {
        "prefill": functools.partial(_beside_ggml, PREFILL),
        "decode": functools.partial(_beside_ggml, DECODE),
        "quantised": functools.partial(_beside_ggml, QUANTISED),
        "first": first,
        "mask": mask,
    }
    with tempfile.TemporaryDirectory() as scratch:
        parser.set_defaults(scratch=scratch)
        os.environ.update(WITHOUT_DRIVER_CACHES, PTXWHEEL_CACHE_DIR=scratch)
        return run_parts(parser, parts)


if __name__ == "__main__":
    sys.exit(main())
