"""Build time and memory of a generated project, and of one with ten times the modules."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.build.worker import measure, report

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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=40, help="of the smaller project")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    sizes = options.modules, GROWTH * options.modules
    costs = [clean_and_unchanged(size, options.jobs) for size in sizes]
    for size, (clean, unchanged) in zip(sizes, costs, strict=True):
        print(f"{size} modules: clean {clean}; unchanged {unchanged}")
    (small, _), (large, _) = costs
    ratios = zip(
        ("time", "CPU time", "memory"), (b / a for a, b in zip(small, large, strict=True)), strict=True
    )
    return report(
        {f"{name} grew {ratio:.1f} times, limit {MOST_RATIO}": ratio <= MOST_RATIO for name, ratio in ratios}
    )


if __name__ == "__main__":
    sys.exit(main())
