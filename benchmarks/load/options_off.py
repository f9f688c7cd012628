"""What a first load pays for options that are switched off, in processor time.

The peer is bare `ptxas` on a build whose constants were written into the source. Making that build takes most
of a first run, and then comes from the build cache.
"""

import argparse
import fnmatch
import functools
import re
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.load.worker import first_load, median_processor_seconds
from benchmarks.measuring import build_in_place, report
from ptxwheel import load_kernel

MOST_OVER_PLAIN = 1.1
KERNELS = Path(__file__).parents[2] / "kernels"


def plain_build(kernel, folder):
    """Build the kernel with each constant's default written in. Return an environment that finds it."""
    infos = map(kernel.info, kernel.modules)
    defaults = {name: constant.default for info in infos for name, constant in info.constants.items()}
    for path in shutil.copytree(KERNELS / "fattn", Path(folder, "kernels", "fattn")).rglob("*.cu*"):
        source = re.sub(
            r"PTXWHEEL_CONSTANT\((\w+)\)", lambda use: str(defaults.get(use[1], use[0])), path.read_text()
        )
        path.write_text(source)
    # Without its table of constants, which no module uses now.
    spec = Path(folder, "kernels", "fattn", "kernel.toml")
    spec.write_text(re.sub(r"(?ms)^\[constants\].*?(?=^\[)", "", spec.read_text()))
    return build_in_place(folder, "plain", [kernel.target])


def compare(arch, pattern, repeats):
    kernel = load_kernel("fattn", arch=arch)
    chosen = [name for name in fnmatch.filter(kernel.modules, pattern) if kernel.info(name).resolve({})]
    if not chosen:
        sys.exit(f"No module with constants matches {pattern!r} for {arch}.")
    with tempfile.TemporaryDirectory() as folder:
        environment = plain_build(kernel, folder)
        for name in chosen:
            ours = functools.partial(first_load, name, arch, assembler="ptxas")
            plain = functools.partial(ours, bare=True, package="plain", environment=environment)
            first, peer = median_processor_seconds(repeats, ours, plain)
            print(
                f"| {arch} | {name} | {first * 1e3:.0f} | {peer * 1e3:.0f} | {first / peer:.2f} |", flush=True
            )
            yield first / peer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=["9.0"])
    parser.add_argument("--modules", default="*bf16_128", help="a pattern (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print(f"Medians of {options.repeats}, in ms")
    print("| GPU | Module | First load | ptxas on the plain build | Ratio |\n" + "|---" * 5 + "|")
    worst = max(max(compare(arch, options.modules, options.repeats)) for arch in options.arch)
    return report({f"Worst ratio {worst:.2f}, at most {MOST_OVER_PLAIN}": worst <= MOST_OVER_PLAIN})


if __name__ == "__main__":
    sys.exit(main())
