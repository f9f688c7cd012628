"""What ptxwheel adds to a program's start when its module is cached, against a bare interpreter's start."""

import argparse
import os
import subprocess
import sys
import tempfile
from statistics import median

from benchmarks.measuring import processor_seconds, report

PROGRAMS = (
    "pass",
    "import ptxwheel",
    "from ptxwheel import load_kernel",
    "import ptxwheel; ptxwheel.load_kernel('fattn', arch='8.0').module('prefill_bf16_128')",
)
MOST_RATIO = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    repeats = parser.parse_args().repeats
    commands = [[sys.executable, "-c", program] for program in PROGRAMS]
    with tempfile.TemporaryDirectory() as cache:
        os.environ.pop("PTXWHEEL_CACHE_DIR", None)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["XDG_CACHE_HOME"] = cache
        subprocess.check_call(commands[-1])  # fills the cache
        rounds = [
            [processor_seconds(subprocess.check_call, each) for each in commands] for _ in range(repeats)
        ]
    bare, imported, *_ = medians = [1e3 * median(column) for column in zip(*rounds, strict=True)]
    print(f"Processor time, medians of {repeats}")
    for program, ms in zip(PROGRAMS, medians, strict=True):
        print(f"{ms:6.1f} ms, {ms - bare:+6.1f} ms, ratio {ms / bare:.2f}: {program}")
    return report(
        {f"`import ptxwheel` within {MOST_RATIO} times a bare start": imported <= MOST_RATIO * bare}
    )


if __name__ == "__main__":
    sys.exit(main())
