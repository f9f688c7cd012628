"""Whether shipping PTX costs anything: kernels from the cache against `ptxas`'s, and the first call."""

import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu import peers
from benchmarks.gpu.checking import OUR_TOLERANCE, Expected, race
from benchmarks.gpu.results import OURS, Row, Table, rows_where
from benchmarks.gpu.rig import environment
from ptxwheel import AssemblyError, Module
from ptxwheel.assemblers.ptxas import find_ptxas
from ptxwheel.devices.programs import Program
from ptxwheel.fattn import FlashAttention
from ptxwheel.targets import parse_target


class Case(NamedTuple):
    name: str
    q_shape: tuple[int, ...]
    kv_shape: tuple[int, ...]
    first_call: bool = False  # or else the speed of the loaded code

    def tensors(self, rig):
        return rig.random(*self.q_shape), *rig.random(2, *self.kv_shape)


_SHAPES = (
    Case("prefill", (2, 8192, 16, 128), (2, 8192, 16, 128)),
    Case("decode", (8, 1, 32, 128), (8, 8192, 8, 128)),
)
CASES = [case._replace(first_call=first_call) for first_call in (False, True) for case in _SHAPES]
QUICK = CASES[:1]
FRESH_PROCESSES = 3
FIRST_CALL_PEERS = (peers.CUDNN, peers.FLEX)
NOISE = 1.03
AHEAD, SLOWEST = "ptxas, ahead of time", "ptxas on the slowest module"
FIRST, CACHED, BEYOND = f"{OURS}, empty cache", f"{OURS}, cached", "empty cache beyond cached"
OVER_AHEAD, OVER_SLOWEST = "slowest ÷ ahead of time", "beyond ÷ slowest module"


class AheadOfTime(FlashAttention):
    """fattn on cubins straight from `ptxas`, with no loader or cache. `seconds` has each one's time."""

    def __init__(self, like):
        super().__init__(like.bundle, like.arch, like.device, parse_target(like.target))
        self.seconds, self.whole_program = [], False

    def module(self, name, /, **constants):
        info, ptxas = self.info(name), next(find_ptxas(), None)
        if ptxas is None:
            raise AssemblyError(
                "This benchmark compares with ptxas: install ptxwheel[cu12] or ptxwheel[cu13]."
            )
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "ptx").write_text(self.ptx(name, **constants))
            arch = f"-arch={self.arch.sm}{parse_target(self.target).suffix}"
            started = time.perf_counter()
            subprocess.run(
                [ptxas.path, arch, *info.assembler_options, "ptx", "-o", "cubin"], cwd=folder, check=True
            )
            self.seconds.append(time.perf_counter() - started)
            self.whole_program |= info.whole_program
            return Module(info, Program(Path(folder, "cubin").read_bytes(), "jit"), self.compute_device)


@contextmanager
def empty_caches():
    with tempfile.TemporaryDirectory() as folder:
        ours = {"PTXWHEEL_CACHE_DIR": Path(folder, "ptxwheel"), "PTXWHEEL_CACHE_PATH": ""}
        torchs = {
            "TORCHINDUCTOR_CACHE_DIR": Path(folder, "inductor"),
            "TRITON_CACHE_DIR": Path(folder, "triton"),
        }
        with environment(**ours, **torchs, CUDA_CACHE_DISABLE=1):
            yield


def measure(rig, case):
    ahead = AheadOfTime(rig.kernel())
    with rig.running(f"{OURS}, {AHEAD}"):
        ahead(*case.tensors(rig))
    return first_calls(rig, case, max(ahead.seconds)) if case.first_call else cached_speed(rig, case, ahead)


def tabulate(rows):
    loaded = rows_where(rows, lambda case: not case.first_call)
    speed = Table("From the cache, against assembled ahead of time", "µs per call", loaded)
    speed.require(OVER_AHEAD, most=NOISE)
    first = Table("First call in a process", "ms", rows_where(rows, lambda case: case.first_call))
    first.require(OVER_SLOWEST, most=1.25)
    return speed, first


def cached_speed(rig, case, ahead):
    row, tensors = Row(case.name), case.tensors(rig)
    calls = {AHEAD: partial(ahead, *tensors)}
    # These are the ones that the loader may come to choose. It never links a whole-program module.
    for assembler in ("", "ptxas", "driver", *(() if ahead.whole_program else ("culink", "nvjitlink"))):
        name = f"{OURS} by {assembler}" if assembler else OURS
        with empty_caches(), environment(PTXWHEEL_ASSEMBLER=assembler), rig.running(name):
            try:
                for _ in ("assembled", "from the cache"):
                    calls[name] = partial(rig.kernel(), *tensors)
                    calls[name]()
            except AssemblyError as error:
                del calls[name]
                row.absent[name] = " ".join(str(error).split())[:200]
    row.values = {name: 1e6 * seconds for name, seconds in race(rig, row, calls, Expected(*tensors)).items()}
    row.compare(OVER_AHEAD, row.best(calls.keys() - {AHEAD}, max), AHEAD)
    return row


def first_calls(rig, case, slowest):
    row, samples = Row(case.name), {FIRST: [], CACHED: []}
    for _ in range(FRESH_PROCESSES):
        with empty_caches():
            for times in samples.values():
                with rig.running(OURS):
                    times.append(rig.in_fresh_process(first_call, case, OURS))
    row.values = {name: 1e3 * statistics.median(times) for name, times in samples.items()}
    row.values |= {BEYOND: row.values[FIRST] - row.values[CACHED], SLOWEST: 1e3 * slowest}
    for peer in FIRST_CALL_PEERS:
        if not rig.allows(row, peer):
            continue
        with empty_caches(), rig.running(peer):
            try:
                row.values[peer] = 1e3 * rig.in_fresh_process(first_call, case, peer)
            except RuntimeError as error:
                row.absent[peer] = str(error)
    row.compare(OVER_SLOWEST, BEYOND, SLOWEST)
    return row


def first_call(rig, case, contender):
    """Seconds until the result is there. Imports and the GPU's context come before the clock starts."""
    tensors = case.tensors(rig)
    rig.synchronize()
    started = time.perf_counter()
    if contender == peers.FLEX:
        out = peers.flex(rig, None, None)(*tensors)
    else:
        out = rig.kernel()(*tensors) if contender == OURS else peers.sdpa(contender, *tensors)
    rig.synchronize()
    seconds = time.perf_counter() - started
    if contender == OURS:
        Expected(*tensors).check(out, OUR_TOLERANCE)
    return seconds
