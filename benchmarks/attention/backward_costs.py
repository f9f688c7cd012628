"""What the backward pass costs that needs no GPU to measure: spills, bank conflicts and extra memory."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.measuring import verdict
from ptxwheel import cpu, load_kernel
from ptxwheel.devices.cpu.scope import HostScope
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.launch.backward import backward_requests
from tests.support.fake_driver import find_ptxas

ARCHS = ("6.1", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
LENGTHS, MOST_GROWTH = (512, 2048), 1.05  # of the memory for each token


def run(fattn, length, heads, size):
    """The bank conflicts and the workspace's bytes of a causal call. Neither depends on the values."""
    q = np.zeros((1, length, heads, size), np.float16)
    spy = mock.patch.object(HostScope, "workspace", autospec=True, side_effect=HostScope.workspace)
    with cpu.counting() as counts, spy as workspace:
        fattn.backward(q, q, q, q, q, np.zeros((1, heads, length), np.float32), causal=True)
    return counts.bank_conflicts, sum(each.args[1] for each in workspace.call_args_list)


def spilt_bytes(fattn, module, constants):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "module.ptx")
        source.write_text(fattn.ptx(module, **constants))
        command = [
            find_ptxas(),
            "-v",
            f"-arch=sm_{fattn.target.replace('.', '')}",
            source,
            "-o",
            f"{source}.o",
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| GPU | Head size | Module | Spilt bytes | Bank conflicts |\n" + "|---" * 5 + "|")
    clean = True
    for arch in ARCHS:
        fattn = load_kernel("fattn", device="cpu", arch=arch)
        for size in (64, 128):
            described = fattn.planner.exports, fattn.properties, Features("float16")
            module, constants = next(backward_requests(*described, size, size))
            spilt, (conflicts, _) = spilt_bytes(fattn, module, constants), run(fattn, 300, 1, size)
            clean &= not spilt and not conflicts
            print(f"| {arch} | {size} | {module} | {spilt} | {conflicts} |", flush=True)
    print(f"No spills and no bank conflicts: {verdict(clean)}")

    fattn = load_kernel("fattn", device="cpu", arch="9.0")
    short, long = (run(fattn, length, 32, 64)[1] / length for length in LENGTHS)
    linear = long <= MOST_GROWTH * short
    print(
        f"Extra bytes for each token, with 32 heads of 64: {short:,.0f} at {LENGTHS[0]:,} tokens and "
        f"{long:,.0f} at {LENGTHS[1]:,}; ratio {long / short:.2f}, at most {MOST_GROWTH}: {verdict(linear)}"
    )
    return not (clean and linear)


if __name__ == "__main__":
    sys.exit(main())
