"""Installed size and the wait for a first call, beside flash-attn-4, which compiles from source at that call.

It needs no GPU, but g++ and `pip install --pre flash-attn-4 torch triton nvidia-cuda-nvcc matplotlib`.

A wait is the processor time of a new process on one core, from after torch's import to the end of a causal
bf16 call with heads of 128. flash-attn-4 compiles for fake tensors and launches nothing. ptxwheel runs on the
tests' fake driver, whose JIT compiler is ptxas. Sizes leave out bytecode, and what torch's CUDA build brings.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measuring import processor_time, report

PEER, OWN = "flash-attn-4", "ptxwheel"
WITH_TORCH = "torch", "triton", "cuda-bindings"
SHAPE = 2, 4096, 16, 128
PEER_WITH_CACHE = f"{PEER}, with its cache switched on"
SIZE, FIRST, SECOND = "Installed size, MB", "First start, s", "Second start, s"


def needed_by(*names):
    """These distributions and all that they require, of those that are installed."""
    from packaging.requirements import Requirement

    found, waiting = {}, list(map(Requirement, names))
    while waiting:
        wanted = waiting.pop()
        for distribution in importlib.metadata.distributions(name=wanted.name):
            if found.setdefault(distribution.name, distribution) is distribution:
                extras = [{"extra": extra} for extra in ("", *wanted.extras)]
                required = map(Requirement, distribution.requires or ())
                waiting += [
                    each for each in required if not each.marker or any(map(each.marker.evaluate, extras))
                ]
    return found


def installed_megabytes(name):
    present = needed_by(*WITH_TORCH)
    added = [each for key, each in needed_by(name).items() if key not in present]
    files = {Path(file.locate()).resolve() for distribution in added for file in distribution.files}
    for package in (OWN, "ptxwheel_build") if name == OWN else ():  # an editable install lists no files
        files |= set(Path(importlib.util.find_spec(package).origin).resolve().parent.rglob("*"))
    return sum(file.stat().st_size for file in files if file.is_file() and file.suffix != ".pyc") / 1e6


def call_peer(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        q = torch.empty(SHAPE, dtype=torch.bfloat16, device="cuda")
        torch.empty_like(q)  # fake tensors import much at their first use
    started = processor_time()
    from flash_attn.cute import flash_attn_func

    with q.fake_mode:
        flash_attn_func(q, q, q, causal=True)
    return processor_time() - started


def call_own(torch):
    from benchmarks.attention.host_time import claim_a_gpu

    claim_a_gpu(torch)
    q = torch.empty(SHAPE, dtype=torch.bfloat16)
    started = processor_time()
    import ptxwheel

    ptxwheel.load_kernel("fattn")(q, q, q, causal=True)
    return processor_time() - started


def seconds_of(command, environment):
    done = subprocess.run(command, env=environment, capture_output=True, text=True)  # the peer warns a lot
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[-1])


def waits(name, arch, **variables):
    """Of a first and a second process, in a new folder for caches."""
    from tests.support.fake_driver import FakeDriver

    command = [sys.executable, "-m", __spec__.name, "--call", name]
    with tempfile.TemporaryDirectory() as folder:
        if name == OWN:
            driver = FakeDriver(Path(folder), devices=[arch], idle=["cuMemsetD8Async"])
            environment = driver.environ() | {"PTXWHEEL_CACHE_DIR": folder}
        else:
            machine = f"sm_{arch.replace('.', '')}"
            environment = os.environ | {
                "FLASH_ATTENTION_FAKE_TENSOR": "1",
                "FLASH_ATTENTION_ARCH": machine,
                "FLASH_ATTENTION_NUM_SMS": "132",
                "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": folder,
                "CUTE_DSL_ARCH": machine + "a" * (arch != "8.0"),
                "CUTE_DSL_CACHE_DIR": folder,
            }
        environment |= variables
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        return [seconds_of(command, environment) for _ in range(2)]


def measure(arch, repeats):
    """For each title, each contestant's figure."""
    rounds = [
        (
            *waits(OWN, arch),
            *waits(PEER, arch),
            waits(PEER, arch, FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1")[1],
        )
        for _ in range(repeats)
    ]
    own_first, own_second, peer_first, peer_second, peer_cached = map(median, zip(*rounds, strict=True))
    return {
        SIZE: {name: installed_megabytes(name) for name in (OWN, PEER)},
        FIRST: {OWN: own_first, PEER: peer_first},
        SECOND: {OWN: own_second, PEER: peer_second, PEER_WITH_CACHE: peer_cached},
    }


def draw(figures, path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    panels = figure.subplots(len(figures), height_ratios=[len(each) for each in figures.values()])
    longest = max(*figures[FIRST].values(), *figures[SECOND].values())
    for panel, (title, values) in zip(panels, figures.items(), strict=True):
        colours = ["#2a7ab9" if name == OWN else "#a0a0a0" for name in values]
        panel.bar_label(panel.barh(list(values), list(values.values()), color=colours), fmt="%.3g", padding=3)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.1 * (max(values.values()) if title == SIZE else longest)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", choices=("8.0", "9.0", "10.0"), default="9.0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, nargs="*", default=(), help="files to draw it in, as SVG or PNG")
    parser.add_argument("--call", choices=(OWN, PEER), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        print((call_own if options.call == OWN else call_peer)(importlib.import_module("torch")))
        return 0
    figures = measure(options.arch, options.repeats)
    print(f"{PEER} {importlib.metadata.version(PEER)}, for {options.arch}, medians of {options.repeats}")
    for title, values in figures.items():
        print(title)
        for name, value in values.items():
            print(f"{value:10.3f}  {value / values[OWN]:6.1f}x  {name}")
    for path in options.plot:
        draw(figures, path)
    return report(
        {f"{title}: below {PEER}": min(each, key=each.get) == OWN for title, each in figures.items()}
    )


if __name__ == "__main__":
    sys.exit(main())
