"""The Python time that the adapters add above `fattn(...)`, against the released commit.

It needs torch and transformers, and no GPU. The two commits take turns.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks import released
from benchmarks.load.worker import verdict

WORKER = Path(__file__).with_name("host_worker.py")
ROUNDS, MOST_OVER_RELEASED = 21, 0.5


def start(environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, WORKER], env=environment, text=True, **pipes)


def run_round(worker):
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit("A worker failed."))


def main():
    with released.checkout() as environment, start(environment) as theirs, start(os.environ) as ours:
        rounds = [(run_round(theirs), run_round(ours)) for _ in range(ROUNDS)]
    missed = False
    for name in rounds[0][0]:
        before, now = (median(each[name] for each in side) for side in zip(*rounds, strict=True))
        is_met = now <= MOST_OVER_RELEASED * before
        missed |= not is_met
        print(
            f"{name:21} {before:5.1f} µs released, {now:5.1f} µs now: {now / before:.2f}, "
            f"target at most {MOST_OVER_RELEASED}: {verdict(is_met)}"
        )
    return missed


if __name__ == "__main__":
    sys.exit(main())
