"""One timed load of an attention module in a fresh process, for the other load_*.py scripts.

Imports, and the GPU's context if one is used, come before the clock starts.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace


class Worker:
    """A process that gets ready at once, and loads at `go`. `bare` leaves ptxwheel's loader out."""

    def __init__(self, module, arch, cache, *, assembler="", bare=False):
        settings = {
            "PTXWHEEL_CACHE_DIR": str(cache),
            "PTXWHEEL_ASSEMBLER": assembler,
            "CUDA_CACHE_DISABLE": "1",
        }
        self.process = subprocess.Popen(
            [sys.executable, __file__, json.dumps([module, arch, assembler if bare else None])],
            env=os.environ | settings | {"PTXWHEEL_CACHE_PATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def ready(self):
        self.process.stdout.readline()
        return self

    def go(self):
        self.process.stdin.close()
        return self

    def result(self):
        """None if the process failed."""
        with self.process:
            output = self.process.stdout.read()
        return None if self.process.returncode else SimpleNamespace(**json.loads(output))


def load_afresh(*arguments, **keywords):
    return Worker(*arguments, **keywords).ready().go().result() or sys.exit("a load failed")


def verdict(met):
    return "met" if met else "MISSED"


def _wait_for_go():
    print(flush=True)
    sys.stdin.read()
    return time.perf_counter()


def _time_loader(name, arch):
    from ptxwheel import load_kernel

    started = _wait_for_go()
    kernel = load_kernel("fattn", arch=arch)
    found = time.perf_counter()
    module = kernel.module(name)
    ended = time.perf_counter()
    return {
        "seconds": ended - started,
        "module_seconds": ended - found,
        "origin": module.origin,
        "digest": hashlib.sha256(module.cubin).hexdigest(),
    }


def _time_bare(name, arch, assembler):
    from cuda.bindings import nvjitlink

    from ptxwheel import driver, load_kernel
    from ptxwheel.assemblers.ptxas import find_ptxas

    kernel = load_kernel("fattn", arch=arch)
    ptx = kernel.ptx(name).encode()
    option = f"-arch={kernel.arch.sm}{kernel.target.lstrip('0123456789.')}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_bytes(ptx)
        command = [next(find_ptxas()).path, option, "module.ptx", "-o", "module.cubin"]
        started = _wait_for_go()
        if assembler == "ptxas":
            subprocess.run(command, cwd=folder, check=True)
        elif assembler == "culink":
            driver.link(ptx, kernel.device)
        else:
            link = nvjitlink.create(1, [option])
            nvjitlink.add_data(link, nvjitlink.InputType.PTX, ptx + b"\0", len(ptx) + 1, "module.ptx")
            nvjitlink.complete(link)
        return {"seconds": time.perf_counter() - started}


def _main(name, arch, bare_assembler):
    from cuda.bindings import nvjitlink

    from ptxwheel import assemblers, driver, fattn  # noqa: F401
    from ptxwheel.bundle import packing  # noqa: F401

    nvjitlink.version()  # loads the library
    if arch is None:
        driver.Allocation(4, 0, 0)  # creates the context
    result = _time_bare(name, arch, bare_assembler) if bare_assembler else _time_loader(name, arch)
    print(json.dumps(result))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
