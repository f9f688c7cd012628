"""Compiles the core, with the host's C++ compiler or else with zig's."""

import functools
import hashlib
import importlib.util
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ptxwheel.cpu import settings
from ptxwheel.errors import NoDeviceError

log = logging.getLogger("ptxwheel")

SOURCES = Path(__file__).parent / "core"
_FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-g0", "-fPIC", "-fvisibility=hidden", "-w"]
# Results must not depend on what the host's compiler would fuse or reorder.
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]
_FLAGS += (
    ["-march=native", "-mprefer-vector-width=512"]
    if platform.machine().lower() in ("x86_64", "amd64")
    else []
)
_PARTS = 4
# With its own C++ library, the core does not care which one the process has loaded already. On Windows,
# Python would not find MinGW's.
_OWN_LIBRARY = {"linux": ["-static-libstdc++", "-Wl,--exclude-libs,ALL"], "win32": ["-static"]}


def digest_of(folder: Path, pattern: str) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).hexdigest()


@functools.cache
def identity() -> list[object]:
    """All that decides whether a compiled core suits this process."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", file.read(1 << 14))[:1]
    except OSError:
        features = [platform.processor(), platform.node()]
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    return [digest_of(SOURCES, "*.?pp"), _FLAGS, system, features]


def _words(command: str) -> list[str]:
    """A program's path as it stands, spaces and all, or else a command line."""
    # On Windows a backslash separates folders, and escapes nothing.
    escaped = command.replace("\\", "\\\\") if sys.platform == "win32" else command
    try:
        program, *options = [command] if shutil.which(command) else shlex.split(escaped)
    except ValueError as error:
        raise NoDeviceError(f"CXX={command} is not a command ({error}). Correct it, or unset it.") from None
    found = shutil.which(program)
    return [os.path.abspath(found) if found else program, *options]


def _compilers() -> Iterator[list[str]]:
    if chosen := os.environ.get("CXX", "").strip():
        yield _words(chosen)
    else:
        found = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
        distinct = {os.path.realpath(path): os.path.abspath(path) for path in found}
        yield from ([path] for path in distinct.values())
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "c++"]


def _compile_with(compiler: list[str], folder: Path) -> bytes:
    """The compiler is given only relative names, as on Windows it may be unable to open other paths."""

    def run(*arguments: str) -> None:
        subprocess.run(
            [*compiler, *arguments], cwd=folder, check=True, capture_output=True, text=True, errors="replace"
        )

    for path in SOURCES.glob("*.?pp"):
        shutil.copyfile(path, folder / path.name)
    # Compiled one by one, the files would spend most of their time on the same standard headers.
    names = sorted(path.name for path in SOURCES.glob("*.cpp"))
    parts = [f"part{number}" for number in range(_PARTS)]
    for number, part in enumerate(parts):
        text = "".join(f'#include "{name}"\n' for name in names[number::_PARTS])
        (folder / f"{part}.cpp").write_text(text, "utf-8")
    pool = ThreadPoolExecutor(settings.host_threads())
    try:
        list(pool.map(lambda part: run(*_FLAGS, "-pipe", "-c", f"{part}.cpp", "-o", f"{part}.o"), parts))
    finally:
        pool.shutdown(cancel_futures=True)
    link = ["-shared", "-O2", "-s", *(f"{part}.o" for part in parts), "-o", "core.so"]
    try:
        run(*link, *_OWN_LIBRARY.get(sys.platform, []))
    except subprocess.CalledProcessError:
        run(*link)
    return (folder / "core.so").read_bytes()


def compile_core() -> bytes:
    """The core as a shared library."""
    failures = []
    for compiler in _compilers():
        log.warning(
            "compiling the CPU device with %s; this happens once, and can take some minutes",
            shlex.join(compiler),
        )
        try:
            with tempfile.TemporaryDirectory(prefix="ptxwheel-core-") as folder:
                return _compile_with(compiler, Path(folder))
        except (OSError, subprocess.CalledProcessError) as error:
            failures.append(
                f"\n- {shlex.join(compiler)}: {(getattr(error, 'stderr', '') or str(error))[:2000].strip()}"
            )
    problem = "no C++ compiler could build it" if failures else "there is no C++ compiler to build it"
    raise NoDeviceError(
        f"The CPU device cannot start, as {problem}. Install ptxwheel's `cpu` extra, which brings one "
        f"(`pip install ziglang` is enough), or name a C++17 compiler in CXX.{''.join(failures)}"
    )
