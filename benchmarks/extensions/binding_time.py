"""The host time of a call into a torch extension, beside the same source built against torch itself.

It needs nvcc and torch. The tensors are on the CPU, and nothing is launched: launch_time.py measures that.
Each figure is the least of the rounds, since other processes can only add to it.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

from benchmarks.measuring import report
from tests.support.projects import Sample
from tests.support.torch_extensions import build_against_torch, installed, with_sources

SOURCE = Path(__file__).with_name("bindings.cpp")
ROUNDS, CALLS, MOST = 200, 200, 1.2
CASES = {
    "Checking four tensors": "module.into(x, x, x, x, True)",
    "The same, allocating the result": "module.allocating(x, x, x, True)",
    "The same, as an operator": "operator(x, x, x, True)",
    "zeros, transpose and to": "module.converting(x)",
    "add_, which takes a Scalar": "module.adding(x)",
}


def build(folder):
    sample = with_sources(Sample(folder / "project"), "ours", 'sources = ["bindings.cpp", "empty.cu"]')
    installed(sample.write({SOURCE.name: SOURCE.read_bytes()}), folder)
    build_against_torch(SOURCE, "peer", folder, "-O2", "-DNDEBUG")


def measure(folder):
    import torch

    sys.path.insert(0, str(folder))
    x = torch.zeros(2, 3, 4)
    scopes = [
        {"x": x, "module": importlib.import_module(name), "operator": getattr(torch.ops, name).allocating}
        for name in ("ours", "peer")
    ]
    targets = {}
    for case, statement in CASES.items():
        timers = [timeit.Timer(statement, timer=time.thread_time_ns, globals=scope) for scope in scopes]
        rounds = [[timer.timeit(CALLS) / CALLS for timer in timers] for _ in range(ROUNDS)]
        ours, peer = map(min, zip(*rounds, strict=True))
        print(f"{case}: {ours:.0f} ns, and torch's own {peer:.0f} ns: {ours / peer:.2f} times")
        targets[f"{case}: at most {MOST} times torch's own"] = ours <= MOST * peer
    return targets


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["PTXWHEEL_DEVICE"] = "cuda"  # so that torch's C functions are called as for a GPU
    with tempfile.TemporaryDirectory(prefix="binding-time-") as folder:
        build(Path(folder))
        return report(measure(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
