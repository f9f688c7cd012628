"""A hit among 10,000 entries against a hit among 10, each in a fresh process."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.load.worker import load_afresh, verdict
from ptxwheel.cache import Entry, entry, names

MODULE, ARCH = "prefill_bf16_128", "8.0"
SIZES = (10, 10_000)
MOST_RATIO = 1.2


def fill(cache, entries):
    load_afresh(MODULE, ARCH, cache)
    (release,) = cache.iterdir()
    for _ in range(entries - 1):
        key = os.urandom(32)
        data = entry.encode(key, Entry(bytes(1000), "ptxas", (12, 9)))
        (release / names.entry_name(MODULE, "sm_80", key)).write_bytes(data)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder, str(size)) for size in SIZES]
        for cache, size in zip(caches, SIZES, strict=True):
            fill(cache, size)
        rounds = [[load_afresh(MODULE, ARCH, cache) for cache in caches] for _ in range(repeats)]
    assert all(hit.origin == "cache" for hits in rounds for hit in hits)
    few, many = (1e3 * median(hit.module_seconds for hit in hits) for hits in zip(*rounds, strict=True))
    met = many / few <= MOST_RATIO
    print(
        f"Median of {repeats} hits: {few:.2f} ms among {SIZES[0]} entries, {many:.2f} ms among {SIZES[1]:,}; "
        f"ratio {many / few:.2f}, at most {MOST_RATIO}: {verdict(met)}"
    )
    return not met


if __name__ == "__main__":
    sys.exit(main())
