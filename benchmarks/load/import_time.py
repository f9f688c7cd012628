"""`import ptxwheel` against a bare interpreter's start."""

import argparse
import subprocess
import sys
import time
from statistics import median

from benchmarks.load.worker import verdict

PROGRAMS = ("pass", "import ptxwheel", "from ptxwheel import load_kernel")
MOST_RATIO = 2


def seconds_to_run(program):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], check=True)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=51)
    repeats = parser.parse_args().repeats
    rounds = [list(map(seconds_to_run, PROGRAMS)) for _ in range(repeats)]
    medians = [median(column) for column in zip(*rounds, strict=True)]
    for program, seconds in zip(PROGRAMS, medians, strict=True):
        print(f"python -c {program!r}: {seconds * 1e3:.1f} ms, ratio {seconds / medians[0]:.2f}")
    met = medians[1] <= MOST_RATIO * medians[0]
    print(f"`import ptxwheel` within {MOST_RATIO} times a bare start, medians of {repeats}: {verdict(met)}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
