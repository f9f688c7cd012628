"""The CPU device: its throughput beside NumPy and an earlier version, decoding beside ptxas, its compile, and
the self-test."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.cpu import workloads
from benchmarks.measuring import processor_seconds, processor_time, run_parts
from ptxwheel import load_kernel
from ptxwheel.cpu import CpuDevice, library, toolchain
from ptxwheel_build.compile.toolchain import find_toolchain
from tests.support.cpu_programs import compile_cuda

FAMILIES = {"9.0": "wgmma", "8.0": "mma.sync", "5.0": "CUDA cores"}
MOST_TIME_GROWTH, MOST_SHADOW, MOST_SELFTEST_SECONDS = 12, 0.5, 60
# Of the time of version 0.2.0 at commit 5124223, which followed neither undefined values nor global races.
MOST_FOR_MATRICES, MOST_FOR_CUDA_CORES = 1.3, 0.5
ONE_CORE = {"PTXWHEEL_CPU_THREADS": "1", "PTXWHEEL_CPU_MULTIPROCESSORS": "3", "OPENBLAS_NUM_THREADS": "1"}
RUNS = 9


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    array_bytes: int


def least_seconds(work):
    return min(processor_seconds(work) for _ in range(5))


def in_turns(*jobs):
    """The median cost of each (Python, workload), in fresh processes that take turns on one core."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [python, workloads.__file__, *map(str, workload)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | ONE_CORE,
                    bufsize=0,
                )
            )
            for python, workload in jobs
        ]

        def run(process):
            process.stdin.write(b"\n")
            return process.stdout.readline().split()

        runs = np.array([[run(each) for each in processes] for _ in range(RUNS)], float)
    return [Cost(*map(median, runs[:, job].T)) for job in range(len(jobs))]


def throughput(options):
    """fp16 attention with every check on."""
    wide, operations = (
        workloads.one_head(options.length).astype(np.float32),
        4 * options.length**2 * workloads.HEAD_SIZE,
    )
    for arch, family in FAMILIES.items():
        (cost,) = in_turns((sys.executable, ("attention", arch, 2, options.length)))
        own = 2 * operations / cost.seconds / 1e9
        peer = operations / least_seconds(lambda: workloads.numpy_attention(*wide)) / 1e9
        print(
            f"{family}: {own:.2f} GFLOP/s against NumPy's {peer:.1f} in fp32, {peer / own:.1f} times as long"
        )
    small, large = in_turns(
        *((sys.executable, ("attention", "8.0", heads, options.length)) for heads in (4, 40))
    )
    longer = large.seconds / small.seconds
    shadow = (large.peak_bytes - small.peak_bytes) / (large.array_bytes - small.array_bytes) - 1
    return {
        f"Ten times the work takes {longer:.1f} times as long, at most {MOST_TIME_GROWTH}": longer
        <= MOST_TIME_GROWTH,
        f"and the checks add {shadow:.2f} of the arrays' memory, at most {MOST_SHADOW}": shadow
        <= MOST_SHADOW,
    }


def against_earlier(options):
    if not options.earlier:
        print("Pass --earlier to compare with another version.")
        return {}
    targets = {}
    with tempfile.TemporaryDirectory() as folder:
        ptx = Path(folder, "plain.ptx")
        ptx.write_text(compile_cuda(str(Path(__file__).with_name("plain_kernels.cu")), "80").rstrip("\0 "))
        cases = {
            f"Attention on {family}": ("attention", arch, 2, options.length)
            for arch, family in FAMILIES.items()
        }
        for name, workload in (cases | {name: ("plain", name, ptx) for name in workloads.PLAIN}).items():
            own, earlier = in_turns((sys.executable, workload), (options.earlier, workload))
            ratio, most = (
                own.seconds / earlier.seconds,
                MOST_FOR_MATRICES if "mma" in name else MOST_FOR_CUDA_CORES,
            )
            targets[
                f"{name}: {1e3 * own.seconds:.0f} ms, {ratio:.2f} of the earlier time, at most {most}"
            ] = ratio <= most
    return targets


def decoding(_):
    """Decoding and binding the largest module, against ptxas assembling the same text."""
    bundle = load_kernel("fattn", arch="8.0").bundle
    _, target, name = max(
        (info.ptx_bytes, target, name)
        for target in bundle.ptx_targets
        for name, info in bundle.modules(target).items()
    )
    ptx, device = bundle.ptx(target, name), CpuDevice.acting_as(target)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx)
        command = [find_toolchain().ptxas, f"-arch={target.sm}", "module.ptx"]
        peer = least_seconds(lambda: subprocess.run(command, cwd=folder, check=True))
    own = least_seconds(lambda: device.load(ptx.encode()))
    print(f"{name} for {target}, {len(ptx) // 1000} KB: {own:.3f} s against {peer:.3f} s, {own / peer:.2f}x")
    return {"decoding takes no longer than ptxas": own <= peer}


def compiling(_):
    started = time.perf_counter()
    seconds = processor_seconds(toolchain.compile_core)
    print(
        f"The core compiles in {time.perf_counter() - started:.1f} s, with {seconds:.1f} s of processor time"
    )
    return {}


def selftest(_):
    started, before = time.perf_counter(), processor_time()
    command = [sys.executable, "-m", "ptxwheel", "selftest", "--arch", "9.0", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    seconds, families = time.perf_counter() - started, report.get("families", [])
    for family in families:
        print(f"{family['family']}: {family['outcome']}, {family['seconds']:.1f} s")
    print(f"{seconds:.1f} s in all, and {processor_time() - before:.1f} s of processor time")
    passed = {family["outcome"] for family in families} == {"passed"}
    return {
        f"Every family passes within {MOST_SELFTEST_SECONDS} s": passed and seconds <= MOST_SELFTEST_SECONDS
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="of the queries and keys, for throughput")
    parser.add_argument(
        "--earlier", metavar="PYTHON", help="of an environment with another version of ptxwheel"
    )
    library.core()
    parts = {
        "throughput": throughput,
        "earlier": against_earlier,
        "decoding": decoding,
        "compile": compiling,
        "selftest": selftest,
    }
    return run_parts(parser, parts)


if __name__ == "__main__":
    sys.exit(main())
