"""Every environment variable that ptxwheel and its build backend read. docs/environment.md explains them.

A variable is read each time that it is needed, so a process may change it. A blank one counts as unset.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from ptxwheel.errors import ArgumentError, TargetError
from ptxwheel.sizes import parse_size
from ptxwheel.targets import parse_target, parse_targets

_Value = TypeVar("_Value")
_ON, _OFF = ("on", "1", "true", "yes"), ("off", "0", "false", "no")


class Variable(Generic[_Value]):
    def __init__(self, name: str, parse: Callable[[str], _Value]) -> None:
        self.name = name
        self.parse = parse

    def text(self) -> str:
        return os.environ.get(self.name, "").strip()

    def read(self) -> _Value | None:
        """None if it is unset. A wrong value is an error that names the variable."""
        try:
            return self.parse(text) if (text := self.text()) else None
        except (ArgumentError, TargetError) as error:
            raise type(error)(f"{self.name}: {error}") from None

    def set(self, text: str) -> None:
        os.environ[self.name] = text

    @contextlib.contextmanager
    def set_to(self, text: str) -> Iterator[None]:
        """Until the block ends."""
        before = os.environ.get(self.name)
        self.set(text)
        try:
            yield
        finally:
            os.environ.pop(self.name, None)
            if before is not None:
                os.environ[self.name] = before


def everything() -> dict[str, str]:
    """A copy of the whole environment: to start a program with, to report, or to look for misspelt names."""
    return dict(os.environ)


def names() -> list[str]:
    """Quicker than `everything`."""
    return list(os.environ)


def parse_folder(text: str) -> Path:
    expanded = os.path.expanduser(text.strip().strip('"'))  # cmd's `set` keeps quotes and spaces
    if expanded.startswith("~"):
        raise ArgumentError(f"{text} needs a home folder, and this user has none")
    return Path(os.path.abspath(expanded))


def parse_source_line(text: str) -> tuple[str, int]:
    file, _, line = (part.strip() for part in text.rpartition(":"))
    is_number = line.isascii() and line.isdigit() and len(line) < 10 and int(line) > 0
    # More than a drive's colon is a column, or a second line with the wrong separator.
    if not (file and is_number) or ":" in file[2:] or "*" in file:
        raise ArgumentError(
            f'{text!r} is no line of source. Write one file and one line, as in "scan.cu:42".'
        )
    return file.replace("\\", "/").removeprefix("./"), int(line)


def _one_of(*choices: str, hint: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ArgumentError(f"{text!r} is unknown. Unset it, or choose from: {', '.join(choices)}.{hint}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    return _one_of(*_ON, *_OFF)(text) in _ON


def _count(what: str, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and 1 <= int(text) <= most):
            raise ArgumentError(f"{text!r} is not a number of {what}. Give a whole number from 1 to {most}.")
        return int(text)

    return parse


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentError(f"{text!r} is not a number of seconds; write it like 30")


def _time(text: str) -> int:
    if not (text.isdecimal() and len(text) <= 20 and int(text) < 2**32):
        raise ArgumentError(f"{text!r} is not a time. Give seconds since 1970, or unset it.")
    return int(text)


def _paths(text: str) -> list[str]:
    return [path for path in text.split(os.pathsep) if path.strip()]


def _build_cache(text: str) -> Path:
    if text.lower() in (*_ON, *_OFF, "none"):
        raise ArgumentError(
            f"{text!r} is not a folder. The cache is always on; for a clean build, name an empty one."
        )
    return parse_folder(text)


def _device(text: str) -> str:
    kind, _, number = text.lower().partition(":")
    if kind == "vulkan" and number.isdecimal():
        return text.lower()
    hint = " vulkan:N names one of Vulkan's devices, and CUDA_VISIBLE_DEVICES chooses among CUDA's."
    return _one_of("cpu", "cuda", "vulkan", hint=hint)(text)


DEVICE = Variable("PTXWHEEL_DEVICE", _device)
"""The kind of device to use where a program names none."""
TARGET = Variable("PTXWHEEL_TARGET", parse_target)
"""The shipped target to load, in place of the best one."""
ASSEMBLER = Variable("PTXWHEEL_ASSEMBLER", _one_of("culink", "nvjitlink", "ptxas", "driver"))
"""The only assembler to use."""
PTXAS = Variable("PTXWHEEL_PTXAS", _paths)
"""The `ptxas` programs to try, in place of a search."""
ALLOW_STALE = Variable("PTXWHEEL_ALLOW_STALE", _switch)
"""Whether an editable install's PTX loads after its sources have changed."""
TUNING = Variable("PTXWHEEL_TUNING", _switch)
"""Whether attention reads tuning tables."""
FALLBACK = Variable("PTXWHEEL_FALLBACK", _one_of("warn", "error"))
"""What an adapter does when it needs PyTorch's own attention."""
FLASH_ATTN = Variable("PTXWHEEL_FLASH_ATTN", _one_of("2", "3", "4"))
"""The newest version of flash-attn that `ptxwheel run` offers."""
SDPA = Variable("PTXWHEEL_SDPA", _switch)
"""Whether `ptxwheel run` also serves torch's own attention functions."""

# The cache never fails a load, so it turns the errors of these four into warnings.
CACHE_DIR = Variable("PTXWHEEL_CACHE_DIR", parse_folder)
"""The cache that is written to."""
CACHE_PATH = Variable("PTXWHEEL_CACHE_PATH", _paths)
"""Read-only caches, searched after it."""
CACHE_SIZE = Variable("PTXWHEEL_CACHE_SIZE", parse_size)
"""The most bytes that the cache keeps."""
LOCK_TIMEOUT = Variable("PTXWHEEL_LOCK_TIMEOUT", _seconds)
"""How long to wait for another process that assembles the same module."""

CPU_ARCH = Variable("PTXWHEEL_CPU_ARCH", parse_target)
"""The compute capability that the CPU device acts as."""
CPU_MULTIPROCESSORS = Variable("PTXWHEEL_CPU_MULTIPROCESSORS", _count("multiprocessors", 999_999))
"""How many multiprocessors it reports."""
CPU_THREADS = Variable("PTXWHEEL_CPU_THREADS", _count("threads", 999_999))
"""How many host threads it uses."""
CPU_SUPPRESS = Variable(
    "PTXWHEEL_CPU_SUPPRESS",
    lambda text: [parse_source_line(each) for each in text.split(",") if each.strip()],
)
"""The lines of source whose faults it lets pass."""

# A build's `-C` settings override these five.
ARCHS = Variable("PTXWHEEL_ARCHS", parse_targets)
"""The targets to build, in place of arch_matrix.toml's."""
BUILD_JOBS = Variable("PTXWHEEL_BUILD_JOBS", _count("jobs", 9999))
"""How many compiles run at once."""
BUILD_CACHE = Variable("PTXWHEEL_BUILD_CACHE", _build_cache)
"""The folder of the build cache."""
MAX_SIZE = Variable("PTXWHEEL_MAX_SIZE", parse_size)
"""The largest wheel that a build may make."""
SPILL_REPORT = Variable("PTXWHEEL_SPILL_REPORT", _switch)
"""Whether a build assembles every module, to report its registers and spills."""

# Other tools define these.
CXX = Variable("CXX", str)
NVCC_CCBIN = Variable("NVCC_CCBIN", str)
TOOLKITS = (Variable("CUDA_HOME", str), Variable("CUDA_PATH", str), Variable("CONDA_PREFIX", str))
SOURCE_DATE_EPOCH = Variable("SOURCE_DATE_EPOCH", _time)
DIST_EXTRA_CONFIG = Variable("DIST_EXTRA_CONFIG", str)
UV = Variable("UV", str)
PYTHONPATH = Variable("PYTHONPATH", str)
HOME = Variable("HOME", str)
XDG_CACHE_HOME = Variable("XDG_CACHE_HOME", str)
LOCAL_KERNELS = Variable("LOCAL_KERNELS", str)
CUDA_CACHE_PATH = Variable("CUDA_CACHE_PATH", str)
