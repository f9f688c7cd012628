"""Kills loads at random moments. The next load must give the right cubin, and must not wait.

Storing takes a sliver of a load. So half of the kills are spread over the whole of it, and the others follow
the appearance of the temporary file by a random few hundred microseconds.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.load.worker import Worker, load_afresh, verdict
from ptxwheel import load_kernel

MODULE, ARCH = "merge", "8.0"
LONGEST_LOAD_SECONDS = 10


def files_by_kind(cache):
    return " + ".join(sorted(path.suffix[1:] for path in Path(cache).glob("*/*"))) or "nothing"


def kill_a_load(cache, delay, after_store_begins):
    worker = Worker(MODULE, ARCH, cache).ready().go()
    while after_store_begins and worker.process.poll() is None:
        if any(path.suffix != ".lock" for path in Path(cache).glob("*/*")):
            break
    deadline = time.perf_counter() + delay
    while time.perf_counter() < deadline:  # sleeping is too coarse
        pass
    with worker.process:
        worker.process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as cache:
        whole_load = load_afresh(MODULE, ARCH, cache).seconds
        os.environ["PTXWHEEL_CACHE_DIR"] = cache
        right = load_kernel("fattn", arch=ARCH).module(MODULE).cubin
    left, bad = Counter(), 0
    for index in range(kills):
        with tempfile.TemporaryDirectory() as cache:
            aimed = index % 2 == 1
            kill_a_load(cache, random.uniform(0, 300e-6 if aimed else whole_load), aimed)
            left[files_by_kind(cache)] += 1
            os.environ["PTXWHEEL_CACHE_DIR"] = cache
            started = time.perf_counter()
            cubin = load_kernel("fattn", arch=ARCH).module(MODULE).cubin
            bad += cubin != right or time.perf_counter() - started > LONGEST_LOAD_SECONDS
    print("Left behind: " + ", ".join(f"{kinds} {count} times" for kinds, count in left.most_common()))
    print(f"{kills} kills, {bad} wrong or delayed loads afterwards: {verdict(not bad)}")
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main())
