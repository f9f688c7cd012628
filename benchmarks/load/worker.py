"""One timed load in a fresh process, for the other benchmarks in this folder.

Imports, and the GPU's context if one is used, come before the clock starts.
"""

import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from benchmarks.measuring import processor_time
from tests.support.processes import Loader

_IMPORTED_BEFOREHAND = (
    "assemblers.nvjitlink",
    "assemblers.ptxas",
    "fattn",
    "devices.cuda",
    "bundle.packing",
    "ptx.constants",
    "cache.locks",
    "cache.upkeep",
)


def start(module, arch, cache, *, assembler="", bare=False, environment=os.environ, **subject):
    """A process that gets ready at once, and loads a module, or one function of it, at `go`.

    `bare` leaves ptxwheel's loader out and times only the assembler. `subject` may name another `kernel`, its
    `package` and a `function`.
    """
    settings = {
        "PTXWHEEL_CACHE_DIR": str(cache),
        "PTXWHEEL_CACHE_PATH": "",
        "PTXWHEEL_ASSEMBLER": assembler,
        "CUDA_CACHE_DISABLE": "1",
    }
    request = {
        "kernel": "fattn",
        "package": None,
        "function": None,
        "assembler": assembler,
        "bare": bare,
    } | subject
    return Loader(module, arch=arch, env=environment | settings, program=("-m", __name__), **request)


def load_afresh(*arguments, **keywords):
    return start(*arguments, **keywords).ready().go().result()


def first_load(module, arch, **keywords):
    with tempfile.TemporaryDirectory() as cache:
        return load_afresh(module, arch, cache, **keywords)


def median_processor_seconds(repeats, *loads):
    """Run the loads in turn, so that other work on the machine disturbs them alike."""
    rounds = [[load().processor_seconds for load in loads] for _ in range(repeats)]
    return [median(column) for column in zip(*rounds, strict=True)]


class _Stopwatch:
    def __init__(self):
        print("ready", flush=True)
        sys.stdin.read()
        self._wall, self._processor = time.perf_counter(), processor_time()

    def read(self):
        return {
            "seconds": time.perf_counter() - self._wall,
            "processor_seconds": processor_time() - self._processor,
        }


def _time_loader(request):
    from ptxwheel import load_kernel

    stopwatch = _Stopwatch()
    kernel = load_kernel(request.kernel, package=request.package, arch=request.arch)
    found = stopwatch.read()["seconds"]
    module = kernel.module(request.module)
    loaded = module.function(request.function) if request.function else module.cubin
    times = stopwatch.read()
    digest = None if request.function else hashlib.sha256(loaded).hexdigest()
    return times | {"module_seconds": times["seconds"] - found, "origin": module.origin, "digest": digest}


def _time_bare(request):
    from cuda.bindings import nvjitlink

    from ptxwheel import driver, load_kernel
    from ptxwheel.assemblers.ptxas import find_ptxas

    kernel = load_kernel(request.kernel, package=request.package, arch=request.arch)
    ptx = kernel.ptx(request.module).encode()
    options = kernel.info(request.module).assembler_options
    option = f"-arch={kernel.arch.sm}{kernel.target.lstrip('0123456789.')}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_bytes(ptx)
        command = [next(find_ptxas()).path, option, *options, "module.ptx", "-o", "module.cubin"]
        stopwatch = _Stopwatch()
        if request.assembler == "ptxas":
            subprocess.run(command, cwd=folder, check=True)
        elif request.assembler == "culink":
            driver.link(ptx, kernel.device)
        else:
            link = nvjitlink.create(1, [option])
            nvjitlink.add_data(link, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "module.ptx")
            nvjitlink.complete(link)
        return stopwatch.read()


def _main(request):
    from cuda.bindings import nvjitlink

    from ptxwheel import driver

    for name in _IMPORTED_BEFOREHAND:
        importlib.import_module(f"ptxwheel.{name}")
    nvjitlink.version()  # loads the library
    if request.arch is None:
        driver.Allocation(4, 0, 0)  # creates the context
    print(json.dumps(_time_bare(request) if request.bare else _time_loader(request)))


if __name__ == "__main__":
    _main(SimpleNamespace(**json.loads(sys.argv[1])))
