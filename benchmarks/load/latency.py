"""A module's first load against the bare assembler on the same PTX, and its cached load against the first.

Both loads are `load_kernel(...).module(...)` in a fresh process. Exits with 1 if a target is missed.
"""

import argparse
import sys
import tempfile
from statistics import median

from benchmarks.load.worker import first_load, load_afresh
from benchmarks.measuring import verdict
from ptxwheel import driver, load_kernel

MOST_OVER_BARE = 1.25
LEAST_SPEED_UP = 50
# The one target that is a time and no ratio: a user should hardly notice a first load.
TIMED_MODULES = ("wgmma_bf16_192", "decode_f16_576")
MOST_SECONDS = 0.4


def measure(module, arch, assembler, repeats):
    """Medians in ms: the bare assembler, the first load, the cached load, and its `module` call alone."""
    samples = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            bare = load_afresh(module, arch, cache, assembler=assembler, bare=True)
            first, cached = (load_afresh(module, arch, cache, assembler=assembler) for _ in range(2))
        assert (first.origin, cached.origin, cached.digest) == ("jit", "cache", first.digest)
        samples.append((bare.seconds, first.seconds, cached.seconds, cached.module_seconds))
    return [1e3 * median(column) for column in zip(*samples, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--arch", default=None if driver.device_count() else "9.0", help="default: the GPU, or 9.0"
    )
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    kernel = load_kernel("fattn", arch=arguments.arch)
    infos = sorted(map(kernel.info, kernel.modules), key=lambda info: info.ptx_bytes)
    linked = [info for info in infos if not info.whole_program]
    linker = "nvjitlink" if arguments.arch else "culink"
    cases = [(info, linker) for info in (linked[0], linked[len(linked) // 2], linked[-1])]
    cases += [(info, "ptxas") for info in infos if info.whole_program][-1:]

    print(f"fattn for {kernel.arch.sm}, medians of {arguments.repeats}, in ms")
    print("| Module | Assembler | Bare | First | First ÷ bare | Cached | `module()` alone | First ÷ cached |")
    print("|---" * 8 + "|")
    overheads, speed_ups = [], {}
    for info, assembler in cases:
        bare, first, cached, module_alone = measure(info.name, arguments.arch, assembler, arguments.repeats)
        overheads.append(first / bare)
        speed_ups[info.name] = first / cached
        print(
            f"| {info.name} | {assembler} | {bare:.0f} | {first:.0f} | {first / bare:.2f} | {cached:.1f} "
            f"| {module_alone:.2f} | {first / cached:.0f} |",
            flush=True,
        )
    met = max(overheads) <= MOST_OVER_BARE, speed_ups[infos[-1].name] >= LEAST_SPEED_UP
    print(f"Every first load within {MOST_OVER_BARE} of the bare assembler: {verdict(met[0])}")
    print(
        f"The largest module, {infos[-1].name}, {LEAST_SPEED_UP} times faster when cached: {verdict(met[1])}"
    )
    for name in filter(kernel.modules.__contains__, TIMED_MODULES):
        seconds = median(first_load(name, arguments.arch).seconds for _ in range(arguments.repeats))
        met += (seconds <= MOST_SECONDS,)
        print(f"First load of {name}: {seconds:.2f} s, at most {MOST_SECONDS} s: {verdict(met[-1])}")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
