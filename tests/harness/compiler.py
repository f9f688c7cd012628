"""Compiles CUDA sources and the emulated GPU with the host's C++ compiler, and keeps the results."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels" / "fattn"
CACHE = HERE.parents[1] / ".pytest_cache" / "harness"
_FLAGS = ["-std=c++20", "-fPIC", "-fno-strict-aliasing", "-fno-exceptions", "-fcf-protection=none"]
_FLAGS += ["-fno-gnu-unique", f"-I{HERE / 'include'}", f"-I{KERNELS}"]


def _compiler(*arguments, text):
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    if compiler is None:
        raise RuntimeError("The CPU harness needs g++ 11 or later. Install it, or name it in CXX.")
    done = subprocess.run([compiler, *_FLAGS, *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The CPU harness could not compile:\n{done.stderr[:4000]}")
    return done.stdout


def _library(key, *arguments, text=""):
    path = CACHE / f"{hashlib.sha256(repr((key, _FLAGS, arguments)).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        _compiler("-shared", "-o", partial, *arguments, text=text)
        partial.replace(path)
    return path


@functools.cache
def machine():
    sources = sorted((HERE / "machine").glob("*.cpp"))
    key = [
        path.read_text() for path in (*sources, HERE / "machine/internal.hpp", HERE / "include/machine.hpp")
    ]
    return ctypes.CDLL(
        _library(key, "-O3", "-flto", "-fno-semantic-interposition", "-Wl,-Bsymbolic-functions", *sources),
        mode=ctypes.RTLD_GLOBAL,
    )


def compile_source(source, defines, constants=()):
    """Returns the library's path, and the names of its kernels and of its exports."""
    text = source.read_text()
    kernels = re.findall(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)", text)
    program = "\n".join(
        [
            '#include "host_ptx.hpp"',
            '#include "entry.hpp"',
            *(f"int constant_{name};" for name in constants),
            f'#include "{source}"',
            *(f"ENTRY({name})" for name in kernels),
        ]
    )
    # Keyed by the preprocessed text, which most targets share.
    options = [f"-D{name}={value}" for name, value in defines.items()]
    expanded = _compiler("-E", "-P", *options, "-xc++", "-", text=program)
    path = _library(expanded, "-O1", "-Wl,-Bsymbolic", "-xc++-cpp-output", "-", text=expanded)
    return path, kernels, re.findall(r"PTXWHEEL_EXPORT\((\w+)", text)
