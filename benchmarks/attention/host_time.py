"""The Python time of a split decode, against the released commit. It needs torch and g++, and no GPU.

Both commits run on the tests' fake driver as an H100, with the launch itself stubbed, and take turns.
The shape is Llama 3's: 32 query heads, 8 KV heads of 128, and from 4,096 keys up. Each figure is the
least of the rounds, since other processes can only add to it.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import released
from benchmarks.load.worker import verdict
from tests.fake_driver import FakeDriver

WORKER = Path(__file__).with_name("host_worker.py")
MOST_OVER_RELEASED, MOST_OVER_REPEATED = 0.5, 1.5


@contextlib.contextmanager
def worker(python_path):
    """Yield a function that runs one round and returns the microseconds for each case."""
    with tempfile.TemporaryDirectory() as folder:
        environment = FakeDriver(Path(folder), devices=["9.0"]).environ() | {"PYTHONPATH": python_path}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, WORKER], env=environment, text=True, **pipes) as process:

            def run_round():
                print(file=process.stdin, flush=True)
                return json.loads(process.stdout.readline() or sys.exit("The worker failed."))

            yield run_round


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    count = parser.parse_args().rounds
    with (
        released.checkout("9.0a") as environment,
        worker(environment["PYTHONPATH"]) as theirs,
        worker(os.environ.get("PYTHONPATH", "")) as ours,
    ):
        rounds = [(theirs(), ours()) for _ in range(count + 1)][1:]  # the first one loads the modules
    before, now = (
        {name: min(each[name] for each in side) for name in side[0]} for side in zip(*rounds, strict=True)
    )

    print(f"{'':20} {'released':>11} {'now':>11}  ratio")
    for name in now:
        print(f"{name:20} {before[name]:8.1f} µs {now[name]:8.1f} µs  {now[name] / before[name]:.2f}")
    targets = [
        (f"{way}, over the release", now[f"{way}, repeated"] / before[f"{way}, repeated"], MOST_OVER_RELEASED)
        for way in ("bare", "sdpa")
    ] + [
        (f"{way}, new over repeated", now[f"{way}, new length"] / now[f"{way}, repeated"], MOST_OVER_REPEATED)
        for way in ("bare", "masked", "sdpa")
    ]
    for name, ratio, most in targets:
        print(f"{name}: {ratio:.2f}, target at most {most}: {verdict(ratio <= most)}")
    return any(ratio > most for _, ratio, most in targets)


if __name__ == "__main__":
    sys.exit(main())
