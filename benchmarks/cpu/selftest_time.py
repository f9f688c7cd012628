"""How long the whole of `ptxwheel selftest` takes on the CPU device, once the core is compiled."""

import json
import os
import subprocess
import sys
import time

from benchmarks.load.worker import verdict
from ptxwheel.cpu.library import core

MOST_SECONDS = 60


def main():
    core()
    before, started = os.times(), time.perf_counter()
    command = [sys.executable, "-m", "ptxwheel", "selftest", "--arch", "9.0", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    seconds, after = time.perf_counter() - started, os.times()
    families = report.get("families", [])
    for family in families:
        print(f"{family['family']}: {family['outcome']}, {family['seconds']:.1f} s")
    processor = after.children_user + after.children_system - before.children_user - before.children_system
    met = bool(families) and all(each["outcome"] == "passed" for each in families) and seconds <= MOST_SECONDS
    print(f"{seconds:.1f} s in all, and {processor:.1f} s of processor time")
    print(f"Every family passes within {MOST_SECONDS} s: {verdict(met)}")
    return not met


if __name__ == "__main__":
    sys.exit(main())
