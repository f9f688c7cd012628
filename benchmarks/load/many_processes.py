"""Many processes start on an empty cache: each module must be assembled once, and no process may fail."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.load.worker import Worker, verdict

MODULES = ("prefill_bf16_128", "decode_bf16_128", "wgmma_bf16_128", "merge")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=64)
    count = parser.parse_args().processes
    with tempfile.TemporaryDirectory() as cache:
        names = [MODULES[index % len(MODULES)] for index in range(count)]
        workers = [Worker(name, "9.0", cache) for name in names]
        for worker in workers:
            worker.ready()
        started = time.perf_counter()
        for worker in workers:
            worker.go()
        results = [worker.result() for worker in workers]
        seconds = time.perf_counter() - started
        files = len(list(Path(cache).glob("*/*")))
    loaded = [(name, result) for name, result in zip(names, results, strict=True) if result]
    assemblies = Counter(name for name, result in loaded if result.origin == "jit")
    met = len(loaded) == count and assemblies == Counter(set(names)) and files == len(assemblies)
    print(
        f"{count} processes, {len(set(names))} modules: {assemblies.total()} assemblies, "
        f"{count - len(loaded)} failures, {files} files left, {seconds:.1f} s: {verdict(met)}"
    )
    return not met


if __name__ == "__main__":
    sys.exit(main())
