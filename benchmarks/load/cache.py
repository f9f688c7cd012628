"""The cache under stress: many processes at once, loads that are killed, and very many entries."""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.load.worker import load_afresh, start
from benchmarks.measuring import run_parts
from ptxwheel import load_kernel
from ptxwheel.cache import Entry, entry, names

CROWD_MODULES = ("prefill_bf16_128", "decode_bf16_128", "wgmma_bf16_128", "merge")
MODULE, ARCH = "merge", "8.0"
LONGEST_LOAD_SECONDS = 10
FEW_ENTRIES, MOST_RATIO = 10, 1.2


def crowd(options):
    """Many processes start on an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        modules = [CROWD_MODULES[index % len(CROWD_MODULES)] for index in range(options.processes)]
        workers = [start(name, "9.0", cache) for name in modules]
        for worker in workers:
            worker.ready()
        for worker in workers:
            worker.go()
        origins = [worker.result().origin for worker in workers]
        files = len(list(Path(cache).glob("*/*")))
    assembled = [name for name, origin in zip(modules, origins, strict=True) if origin == "jit"]
    print(
        f"{len(workers)} processes, {len(set(modules))} modules: {len(assembled)} assemblies, {files} files"
    )
    return {
        "Each module is assembled once": sorted(assembled) == sorted(set(modules)) and files == len(assembled)
    }


def files_by_kind(cache):
    return " + ".join(sorted(path.suffix[1:] for path in Path(cache).glob("*/*"))) or "nothing"


def kill_a_load(cache, delay, after_store_begins):
    worker = start(MODULE, ARCH, cache).ready().go()
    while after_store_begins and worker.process.poll() is None:
        if any(path.suffix != ".lock" for path in Path(cache).glob("*/*")):
            break
    deadline = time.perf_counter() + delay
    while time.perf_counter() < deadline:  # sleeping is too coarse
        pass
    with worker.process:
        worker.process.kill()


def kills(options):
    """Storing takes a sliver of a load, so every other kill comes just after the temporary file appears."""
    with tempfile.TemporaryDirectory() as cache:
        whole_load = load_afresh(MODULE, ARCH, cache).seconds
        os.environ["PTXWHEEL_CACHE_DIR"] = cache
        right = load_kernel("fattn", arch=ARCH).module(MODULE).cubin
    left, bad = Counter(), 0
    for index in range(options.kills):
        with tempfile.TemporaryDirectory() as cache:
            aimed = index % 2 == 1
            kill_a_load(cache, random.uniform(0, 300e-6 if aimed else whole_load), aimed)
            left[files_by_kind(cache)] += 1
            os.environ["PTXWHEEL_CACHE_DIR"] = cache
            started = time.perf_counter()
            cubin = load_kernel("fattn", arch=ARCH).module(MODULE).cubin
            bad += cubin != right or time.perf_counter() - started > LONGEST_LOAD_SECONDS
    print("Left behind: " + ", ".join(f"{kinds} {count} times" for kinds, count in left.most_common()))
    return {f"{bad} wrong or delayed loads after {options.kills} kills, none allowed": not bad}


def fill(cache, entries):
    load_afresh(MODULE, ARCH, cache)
    (release,) = cache.iterdir()
    for _ in range(entries - 1):
        key = os.urandom(32)
        data = entry.encode(key, Entry(bytes(1000), "ptxas", (12, 9)))
        (release / names.entry_name(MODULE, "sm_80", key)).write_bytes(data)


def large(options):
    """A hit among very many entries against a hit among few, each in a fresh process."""
    sizes = FEW_ENTRIES, options.entries
    with tempfile.TemporaryDirectory() as folder:
        caches = [Path(folder, name) for name in ("few", "many")]
        for cache, size in zip(caches, sizes, strict=True):
            fill(cache, size)
        rounds = [[load_afresh(MODULE, ARCH, cache) for cache in caches] for _ in range(options.repeats)]
    assert all(hit.origin == "cache" for hits in rounds for hit in hits)
    few, many = (1e3 * median(hit.module_seconds for hit in hits) for hits in zip(*rounds, strict=True))
    print(f"Median hit: {few:.2f} ms among {sizes[0]} entries, {many:.2f} ms among {sizes[1]:,}")
    return {f"Ratio {many / few:.2f}, at most {MOST_RATIO}": many / few <= MOST_RATIO}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=64)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--entries", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=31)
    return run_parts(parser, {"crowd": crowd, "kills": kills, "large": large})


if __name__ == "__main__":
    sys.exit(main())
