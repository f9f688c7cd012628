"""A strict fake `libcuda.so.1`, which the real cuda-bindings loads in a child process.

It checks what a driver checks: contexts, handles, streams, launch limits, what is legal during a capture,
whether a cubin suits the GPU, and tensor maps. Its JIT is a real ptxas, so cubins are real. Device memory is
host memory. Kernels do not run, but a test sees each launch and may do its work (see `inside.py`).

Run a whole test in a child process:

    @on_fake_driver(devices=["8.0", "9.0"])
    def test_something():
        seen = inside.watch_launches()
        ...

Or start any program on it, and read what it asked of the driver:

    fake = FakeDriver(tmp_path, devices=["9.0"], version="12.4", refused_cubins=1)
    subprocess.run([sys.executable, "-m", "ptxwheel", "doctor"], env=fake.environ())
    assert fake.calls("cuLinkAddData") == []

Or `fake.run(function, *arguments)`, which calls a module-level function there and returns its result.
The fake reads its environment at every call, so the child may change a fault on the way.
"""

import functools
import importlib.metadata
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent

# Calls that make the host wait for the GPU.
SYNCHRONIZING = frozenset(
    [
        "cuCtxSynchronize",
        "cuStreamSynchronize",
        "cuEventSynchronize",
        "cuMemFree",
        "cuMemcpyDtoH",
        "cuMemcpyHtoD",
    ]
)


@functools.cache
def _library_folder():
    folder = tempfile.TemporaryDirectory(prefix="fake-libcuda-")
    output = Path(folder.name, "libcuda.so.1")
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["g++", *flags, HERE / "libcuda.cpp", "-o", output], check=True)
    return folder


@functools.cache
def find_ptxas():
    """The ptxas of NVIDIA's wheel, or in a child process the one that its parent found."""
    if os.environ.get("FAKE_CUDA_PTXAS"):
        return os.environ["FAKE_CUDA_PTXAS"]
    for name in ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"):
        for distribution in importlib.metadata.distributions(name=name):
            return str(next(file.locate() for file in distribution.files if file.name == "ptxas"))
    raise FileNotFoundError("the fake driver needs ptxas: pip install nvidia-cuda-nvcc-cu12")


def read_calls(log, *names):
    """The logged calls, or those with one of these names, as dicts.

    Each has name, status (0 is success), pid and device (the current context's), and where it applies stream,
    event, pointer, function, kind ("cubin" or "ptx"), options, and fresh_bytes (memory that no pool had).
    """
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [call for call in map(json.loads, lines) if not names or call["name"] in names]


@dataclass
class FakeDriver:
    folder: Path
    devices: Sequence[str] = (
        "8.0",
    )  # compute capabilities; none gives CUDA_ERROR_NO_DEVICE; 5.x has no pools
    version: str = "13.0"  # PTX that is newer than this CUDA release is refused
    jit_disabled: bool = False  # CUDA_DISABLE_PTX_JIT=1
    jit_missing: bool = False  # CUDA_ERROR_JIT_COMPILER_NOT_FOUND
    refused_cubins: int = 0  # each process's first so many fail with CUDA_ERROR_INVALID_IMAGE
    fail: Mapping[str, int] = field(
        default_factory=dict
    )  # the status that a call always gives: {"cuInit": 803}
    idle: Sequence[str] = ()  # calls that succeed at once and do nothing, for timing their callers
    python: str = sys.executable  # for `run`: another environment's, to try other bindings

    @property
    def log(self):
        return Path(self.folder, "cuda-calls.jsonl")

    def environ(self, base=None):
        """`base`, by default this process's environment, with the fake driver put in."""
        base = dict(os.environ if base is None else base)
        major, minor = map(int, self.version.split("."))
        return base | {
            "LD_LIBRARY_PATH": _prepend(_library_folder().name, base.get("LD_LIBRARY_PATH")),
            "CUDA_DISABLE_PTX_JIT": str(int(self.jit_disabled)),
            "FAKE_CUDA_DEVICES": " ".join(arch.replace(".", "") for arch in self.devices),
            "FAKE_CUDA_FAIL": " ".join(f"{name}={status}" for name, status in self.fail.items()),
            "FAKE_CUDA_IDLE": "".join(f"{name} " for name in self.idle),
            "FAKE_CUDA_LOG": str(self.log),
            "FAKE_CUDA_PTXAS": "" if self.jit_missing else find_ptxas(),
            "FAKE_CUDA_REFUSED_CUBINS": str(self.refused_cubins),
            "FAKE_CUDA_VERSION": str(1000 * major + 10 * minor),
        }

    def calls(self, *names):
        return read_calls(self.log, *names)

    def run(self, function, /, *arguments, **keywords):
        """Call a module-level function in a new process. Arguments and result are pickled."""
        exchange = Path(self.folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments, keywords)))
        environment = self.environ()
        environment["PYTHONPATH"] = _prepend(str(HERE.parents[1]), environment.get("PYTHONPATH"))
        command = [self.python, "-X", "faulthandler", "-m", "tests.support.fake_driver", exchange]
        child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        print(child.stdout, end="")
        # An error in a finalizer or a launch hook is only printed.
        assert child.returncode == 0 and "Exception ignored" not in child.stderr, child.stderr
        return pickle.loads(exchange.read_bytes())


def _prepend(first, rest):
    return f"{first}{os.pathsep}{rest}" if rest else first


def on_fake_driver(**settings):
    """Run the decorated test in a child process on a `FakeDriver`. Its arguments must be picklable."""

    def decorate(test):
        @functools.wraps(test)
        def in_child(**arguments):
            with tempfile.TemporaryDirectory() as folder:
                FakeDriver(Path(folder), **settings).run(test, **arguments)

        return in_child

    return decorate
