"""Check results, then time ptxwheel beside PyTorch's attention kernels, all in one run.

Needs an NVIDIA GPU, a CUDA build of torch, matplotlib, and for `model` transformers and 40 GB.
The targets are for an H100. Exits with 1 if one is missed or a suite fails, and with 2 if there is no GPU.
"""

import argparse
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path

SUITES = ("prefill", "decode", "masks", "overhead", "loading", "model")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    parser.add_argument("--samples", type=int, default=20, help="timings behind each median")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}: choose from {', '.join(SUITES)}")
    if arguments.samples < 1:
        parser.error("--samples must be 1 or more")
    if not importlib.util.find_spec("torch") or not importlib.import_module("torch").cuda.is_available():
        parser.exit(
            2, "These benchmarks need an NVIDIA GPU and a CUDA build of torch. Nothing was measured.\n"
        )

    from benchmarks.gpu import report
    from benchmarks.gpu.rig import Rig

    rig, tables, failed = Rig(arguments.samples), [], []
    setup = rig.describe() | {"command": " ".join(["python -m benchmarks.gpu", *sys.argv[1:]])}
    for suite in arguments.suites or SUITES:
        try:
            for table in importlib.import_module(f"benchmarks.gpu.{suite}").run(rig):
                tables.append(table)
                print(report.markdown(table), flush=True)
                report.write(arguments.output, setup, tables)
        except Exception:  # GPU time is dear, so the other suites still run
            traceback.print_exc()
            failed.append(suite)
    print(f"Results are in {arguments.output}." + "".join(f" Suite {suite} FAILED." for suite in failed))
    return int(bool(failed) or not all(target.met for table in tables for target in table.targets))


if __name__ == "__main__":
    sys.exit(main())
