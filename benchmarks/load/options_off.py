"""What a first load pays for options that are switched off, in processor time.

The peer is bare `ptxas` on a build whose constants were written into the source.
"""

import argparse
import fnmatch
import functools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.load.worker import first_load, median_processor_seconds
from benchmarks.measuring import build_in_place, report
from ptxwheel import load_kernel
from ptxwheel.targets import parse_target
from ptxwheel_build.config.kernel_spec import read_kernel

MOST_OVER_PLAIN = 1.1
KERNELS = Path(__file__).parents[2] / "kernels"


def plain_build(kernel, names, folder):
    """Build those modules with each constant's default written in. Return an environment that finds it."""
    infos = map(kernel.info, names)
    defaults = {name: constant.default for info in infos for name, constant in info.constants.items()}
    for path in shutil.copytree(KERNELS / "fattn", Path(folder, "kernels", "fattn")).rglob("*.cu*"):
        source = re.sub(
            r"PTXWHEEL_CONSTANT\((\w+)\)", lambda use: str(defaults.get(use[1], use[0])), path.read_text()
        )
        path.write_text(source)
    modules = read_kernel(KERNELS / "fattn", KERNELS.parent).modules_for(parse_target(kernel.target))
    tables = (
        f'[[module]]\nname = "{each.name}"\nsource = "{each.source.name}"\n'
        f"defines = {json.dumps([f'{name}={text}' for name, text in each.defines.items()])}\n"
        for each in modules
        if each.name in names
    )
    Path(folder, "kernels", "fattn", "kernel.toml").write_text("".join(tables))
    return build_in_place(folder, "plain", [kernel.target])


def compare(arch, pattern, repeats):
    kernel = load_kernel("fattn", arch=arch)
    chosen = [name for name in fnmatch.filter(kernel.modules, pattern) if kernel.info(name).resolve({})]
    if not chosen:
        sys.exit(f"No module with constants matches {pattern!r} for {arch}.")
    with tempfile.TemporaryDirectory() as folder:
        environment = plain_build(kernel, chosen, folder)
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
