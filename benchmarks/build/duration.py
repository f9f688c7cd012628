"""The time and memory of wheel builds: ptxwheel's own, and how they grow with a generated project."""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import processor_time, run_parts

CHECKOUT = Path(__file__).parents[2]
MOST_SECONDS, MOST_MEGABYTES, MOST_REBUILD_SHARE = 240, 2000, 0.05
GROWTH = 10
MOST_RATIO = 1.25 * GROWTH

PYPROJECT = """
project = { name = "many", version = "1", dependencies = ["ptxwheel"] }
tool.ptxwheel.package = "many"
"""
# Each SEED gives other PTX, so no two modules share any work.
SOURCE = """
__global__ void mix(unsigned* p) {
  unsigned x = p[threadIdx.x];
#pragma unroll
  for (unsigned i = 1; i <= 200; ++i) x = (x ^ x >> 7) * (2 * i * SEED + 1) + p[i];
  p[threadIdx.x] = x;
}
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    """An upper bound: the backend's peak, plus the largest assembler's for each job."""

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, at most {self.megabytes:.0f} MB"


def build(project, cache, jobs):
    started = time.perf_counter()
    import ptxwheel_build

    os.chdir(project)
    with tempfile.TemporaryDirectory() as folder:
        ptxwheel_build.build_wheel(folder, {"build-cache": cache, "jobs": str(jobs)})
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    megabytes = (own.ru_maxrss + jobs * children.ru_maxrss) * 1024 / 1e6
    return Cost(time.perf_counter() - started, processor_time(), megabytes)


def measure(project, cache, jobs):
    """One build in a fresh process. Installing the build tools is left out."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence) as process:
        return process.submit(build, project, cache, jobs).result()


def silence():
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def own_wheel(options):
    """A clean build for the whole matrix, then an unchanged rebuild."""
    with tempfile.TemporaryDirectory() as cache:
        clean = measure(CHECKOUT, cache, options.jobs)
        _, again, _ = sorted(measure(CHECKOUT, cache, options.jobs) for _ in range(3))
    share = again.seconds / clean.seconds
    print(f"clean, {options.jobs} jobs: {clean}")
    print(f"unchanged, median of 3: {again}; {share:.1%} of the clean build's time")
    return {
        f"clean build within {MOST_SECONDS} s": clean.seconds <= MOST_SECONDS,
        f"clean build within {MOST_MEGABYTES} MB": clean.megabytes <= MOST_MEGABYTES,
        f"unchanged rebuild within {MOST_REBUILD_SHARE:.0%}": share <= MOST_REBUILD_SHARE,
    }


def clean_and_unchanged(modules, jobs):
    files = {
        "pyproject.toml": PYPROJECT,
        "arch_matrix.toml": 'targets = ["8.0", "9.0"]',
        "src/many/__init__.py": "",
        "kernels/mix/mix.cu": SOURCE,
        "kernels/mix/kernel.toml": "".join(
            f'[[module]]\nname = "m{seed}"\nsource = "mix.cu"\ndefines.SEED = {seed}\n'
            for seed in range(1, modules + 1)
        ),
    }
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as cache:
        for name, text in files.items():
            Path(project, name).parent.mkdir(parents=True, exist_ok=True)
            Path(project, name).write_text(text)
        return measure(project, cache, jobs), measure(project, cache, jobs)


def growth(options):
    """A generated project, against one with ten times the modules."""
    sizes = options.modules, GROWTH * options.modules
    costs = [clean_and_unchanged(size, options.jobs) for size in sizes]
    for size, (clean, unchanged) in zip(sizes, costs, strict=True):
        print(f"{size} modules: clean {clean}; unchanged {unchanged}")
    (small, _), (large, _) = costs
    ratios = zip(
        ("time", "CPU time", "memory"), (b / a for a, b in zip(small, large, strict=True)), strict=True
    )
    return {
        f"{name} grew {ratio:.1f} times, limit {MOST_RATIO}": ratio <= MOST_RATIO for name, ratio in ratios
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=40, help="of the smaller generated project")
    parser.add_argument("--jobs", type=int, default=2)
    return run_parts(parser, {"own": own_wheel, "growth": growth})


if __name__ == "__main__":
    sys.exit(main())
