"""What a first load pays for options that are switched off, in processor time.

One module's whole first load is set against the release's. Then, for each module, removing the dead branches
and assembling the rest is set against assembling a build whose constants were written into the source.
"""

import argparse
import fnmatch
import functools
import re
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import released
from benchmarks.load.projects import build_in_place
from benchmarks.load.worker import first_load, median_processor_seconds, processor_time, verdict
from ptxwheel import load_kernel
from ptxwheel.assemblers import candidates
from ptxwheel.bundle import read_bundle
from ptxwheel.devices.cuda.loading import job_for
from ptxwheel.ptx.dead_code import without_dead_code
from ptxwheel.targets import parse_target

MODULE, ARCH = "prefill_bf16_128", "8.0"
MOST_OF_RELEASE = 0.7
MOST_OVER_PLAIN = 1.15
KERNELS = Path(__file__).parents[2] / "kernels"


def against_release(repeats):
    with released.checkout(ARCH) as environment:
        load = functools.partial(first_load, MODULE, ARCH)
        now, before = median_processor_seconds(
            repeats, load, functools.partial(load, environment=environment)
        )
    met = now <= MOST_OF_RELEASE * before
    print(
        f"First load of {MODULE} for {ARCH}: {now * 1e3:.0f} ms, and {before * 1e3:.0f} ms in the release; "
        f"ratio {now / before:.2f}, at most {MOST_OF_RELEASE}: {verdict(met)}",
        flush=True,
    )
    return met


def plain_build(kernel):
    """The bundle that the kernel's sources give with each constant's default written in."""
    infos = map(kernel.info, kernel.modules)
    defaults = {name: constant.default for info in infos for name, constant in info.constants.items()}
    with tempfile.TemporaryDirectory() as folder:
        for path in shutil.copytree(KERNELS / "fattn", Path(folder, "kernels", "fattn")).rglob("*.cu*"):
            source = re.sub(
                r"PTXWHEEL_CONSTANT\((\w+)\)", lambda use: str(defaults.get(use[1], use[0])), path.read_text()
            )
            path.write_text(source)
        # Without its table of constants, which no module uses now.
        spec = Path(folder, "kernels", "fattn", "kernel.toml")
        spec.write_text(re.sub(r"(?ms)^\[constants\].*?(?=^\[)", "", spec.read_text()))
        build_in_place(folder, "plain", [kernel.target])
        return read_bundle(Path(folder, "src", "plain", "_ptx", "fattn.ptxb"))


def milliseconds(work, *arguments):
    started = processor_time()
    work(*arguments)
    return (processor_time() - started) * 1e3


def against_plain_build(arch, pattern, repeats):
    kernel = load_kernel("fattn", arch=arch)
    target, plain, ptxas = parse_target(kernel.target), plain_build(kernel), next(candidates("ptxas"))
    ratios = []
    for name in fnmatch.filter(kernel.modules, pattern):
        if not kernel.info(name).resolve({}):
            continue
        job = job_for(kernel.info(name), target, kernel.arch, None, None)
        shipped = kernel.bundle.ptx(target, name)
        texts = shipped, kernel.ptx(name), plain.ptx(target, name)
        rounds = [
            [
                milliseconds(without_dead_code, shipped),
                *(milliseconds(ptxas.assemble, job, t) for t in texts),
            ]
            for _ in range(repeats)
        ]
        cutting, uncut, rest, peer = map(median, zip(*rounds, strict=True))
        ratios.append((cutting + rest) / peer)
        print(
            f"| {target} | {name} | {uncut:.0f} | {cutting:.0f} + {rest:.0f} "
            f"| {peer:.0f} | {ratios[-1]:.2f} |",
            flush=True,
        )
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["8.0", "9.0"])
    parser.add_argument("--modules", default="*", help="a pattern such as '*bf16_128'")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    met = against_release(arguments.repeats)
    print(f"ptxas, medians of {arguments.repeats}, in ms")
    print("| Target | Module | Uncut | Cutting + the rest | Plain build | Ratio |\n" + "|---" * 6 + "|")
    worst = max(
        ratio
        for arch in arguments.arch
        for ratio in against_plain_build(arch, arguments.modules, arguments.repeats)
    )
    print(f"Worst ratio {worst:.2f}, at most {MOST_OVER_PLAIN}: {verdict(worst <= MOST_OVER_PLAIN)}")
    return not (met and worst <= MOST_OVER_PLAIN)


if __name__ == "__main__":
    sys.exit(main())
