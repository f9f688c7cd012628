"""The CPU device: its throughput beside NumPy, decoding beside ptxas, its compile, and the self-test."""

import argparse
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.measuring import processor_seconds, processor_time, run_parts
from ptxwheel import load_kernel
from ptxwheel.cpu import CpuDevice, library, toolchain
from ptxwheel_build.compile.toolchain import find_toolchain

FAMILIES = {"8.0": "mma.sync", "9.0": "wgmma", "5.0": "CUDA cores"}
HEAD_SIZE = 128
MOST_TIME_GROWTH, MOST_MEMORY_GROWTH, MOST_SELFTEST_SECONDS = 12, 1.05, 60
ONE_CORE = {"PTXWHEEL_CPU_THREADS": "1", "PTXWHEEL_CPU_MULTIPROCESSORS": "3", "OPENBLAS_NUM_THREADS": "1"}


class Cost(NamedTuple):
    seconds: float
    numpy_seconds: float
    bytes_beyond_arrays: int


def least_seconds(work):
    return min(processor_seconds(work) for _ in range(5))


def numpy_attention(q, k, v):
    """Of one head, in fp32."""
    weights = np.exp(q @ k.T * HEAD_SIZE**-0.5)
    return weights @ v / weights.sum(1, keepdims=True)


def attend(arch, heads, length):
    fattn = load_kernel("fattn", device="cpu", arch=arch)
    one = np.random.default_rng(0).standard_normal((3, 1, length, 1, HEAD_SIZE)).astype(np.float16)
    arrays, wide = one.repeat(heads, 3), one[:, 0, :, 0].astype(np.float32)
    out = fattn(*arrays, num_splits=1)
    np.testing.assert_allclose(out[0, :, -1], numpy_attention(*wide), atol=2e-3)
    return Cost(
        least_seconds(lambda: fattn(*arrays, out=out, num_splits=1)),
        heads * least_seconds(lambda: numpy_attention(*wide)),
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - arrays.nbytes - out.nbytes,
    )


def on_one_core(*arguments):
    """In a fresh process, whose peak of memory is its own."""
    with (
        mock.patch.dict(os.environ, ONE_CORE),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(attend, *arguments).result()


def throughput(options):
    """fp16 attention with every check on."""
    for arch, family in FAMILIES.items():
        cost, operations = on_one_core(arch, 2, options.length), 4 * 2 * options.length**2 * HEAD_SIZE
        own, peer = operations / cost.seconds / 1e9, operations / cost.numpy_seconds / 1e9
        print(
            f"{family}: {own:.2f} GFLOP/s against NumPy's {peer:.1f} in fp32, {peer / own:.1f} times as long"
        )
    small, large = (on_one_core("8.0", heads, options.length) for heads in (4, 40))
    longer, larger = large.seconds / small.seconds, large.bytes_beyond_arrays / small.bytes_beyond_arrays
    return {
        f"Ten times the work takes {longer:.1f} times as long, at most {MOST_TIME_GROWTH}": longer
        <= MOST_TIME_GROWTH,
        f"and {larger:.2f} times the other memory, at most {MOST_MEMORY_GROWTH}": larger
        <= MOST_MEMORY_GROWTH,
    }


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
    library.core()
    parts = {"throughput": throughput, "decoding": decoding, "compile": compiling, "selftest": selftest}
    return run_parts(parser, parts)


if __name__ == "__main__":
    sys.exit(main())
