"""Attention on the CPU device against the release's g++ harness, and how its time and memory grow."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks import released
from benchmarks.build.worker import report

FAMILIES = {"8.0": "mma.sync", "9.0a": "wgmma", "5.0": "CUDA cores"}
LEAST_SPEEDUP, MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 4, 12, 1.05


def measure(machine, target, heads=2, length=512, environment=None):
    command = [
        sys.executable,
        Path(__file__).with_name("worker.py"),
        machine,
        target,
        str(heads),
        str(length),
    ]
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    targets = {}
    with released.checkout() as environment:
        for target, family in FAMILIES.items():
            peer, own = measure("harness", target, environment=environment), measure("device", target)
            speedup = own["gflops"] / peer["gflops"]
            print(f"{family}: {own['gflops']:.2f} GFLOP/s against {peer['gflops']:.2f}, {speedup:.1f}x")
            targets[f"{family} at least {LEAST_SPEEDUP}x the harness"] = speedup >= LEAST_SPEEDUP
    small, large = (measure("device", "8.0", heads) for heads in (4, 40))
    time, memory = (large[figure] / small[figure] for figure in ("seconds", "bytes"))
    print(f"ten times the work: {time:.1f}x the time, {memory:.2f}x the memory beyond the arrays")
    targets[f"ten times the work in at most {MOST_TIME_GROWTH}x the time"] = time <= MOST_TIME_GROWTH
    targets["and no more memory than its arrays"] = memory <= MOST_MEMORY_GROWTH
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
