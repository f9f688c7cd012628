"""Check results, then time ptxwheel beside PyTorch's attention kernels, all in one run.

Needs an NVIDIA GPU and a CUDA build of torch; `model` also needs transformers and 40 GB. The targets are for
an H100. Exits with 1 if one is missed or a row fails or is not reached, and with 2 if there is no GPU.
"""

import argparse
import importlib
import importlib.util
import math
import sys
import time
from pathlib import Path

from benchmarks.gpu import schedule
from benchmarks.gpu.supervisor import Supervisor

SUITES = ("prefill", "decode", "training", "dropout", "quantised", "masks", "overhead", "loading", "model")
QUICK_MINUTES = 3


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all")
    add("--quick", action="store_true", help=f"a few cases of each suite, in {QUICK_MINUTES} minutes at most")
    add("--minutes", type=float, help="stop after this long, with the rows that are done")
    add("--timeout", type=float, help="seconds after which a step has hung (default: 180, or 60 if quick)")
    add("--no-smoke", action="store_true", help="do not run `ptxwheel selftest` first")
    add("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add("--samples", type=int, default=20, help="timings behind each median")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")
    for name in ("samples", "minutes", "timeout"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name} must be more than 0")
    if arguments.quick and set(arguments.suites) == {"model"}:
        parser.error("the suite model has no quick cases")
    if not importlib.util.find_spec("torch") or not importlib.import_module("torch").cuda.is_available():
        parser.exit(
            2, "These benchmarks need an NVIDIA GPU and a CUDA build of torch. Nothing was measured.\n"
        )
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output: {error}")
    return arguments


def main():
    started, arguments = time.monotonic(), parse_arguments()
    deadline = started + 60 * (arguments.minutes or (QUICK_MINUTES if arguments.quick else math.inf))
    step_seconds = arguments.timeout or (60 if arguments.quick else 180)
    if not arguments.no_smoke and not schedule.smoke_test(arguments.output, step_seconds, deadline):
        return 1

    from benchmarks.gpu.rig import Rig

    suites = [importlib.import_module(f"benchmarks.gpu.{name}") for name in arguments.suites or SUITES]
    rig = Rig(arguments.samples)
    setup = rig.describe() | {"command": " ".join(["python -m benchmarks.gpu", *sys.argv[1:]])}
    with Supervisor(rig, step_seconds, deadline) as supervisor:
        return schedule.run(supervisor, schedule.in_order(suites, arguments.quick), setup, arguments.output)


if __name__ == "__main__":
    sys.exit(main())
