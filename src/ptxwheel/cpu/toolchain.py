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
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from ptxwheel import environment
from ptxwheel.cpu import settings
from ptxwheel.errors import NoDeviceError
from ptxwheel.progress import Progress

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
_REDRAW_SECONDS = 0.5
# With its own C++ library, the core does not care which one the process has loaded already. On Windows,
# Python would not find MinGW's.
_OWN_LIBRARY = {"linux": ["-static-libstdc++", "-Wl,--exclude-libs,ALL"], "win32": ["-static"]}


def _sources() -> dict[str, bytes]:
    """Each file of the core, by its path within it."""
    return {path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in SOURCES.rglob("*.?pp")}


@functools.cache
def identity() -> list[object]:
    """All that decides whether a compiled core suits this process."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", file.read(1 << 14))[:1]
    except OSError:
        features = [platform.processor(), platform.node()]
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    sources = {name: hashlib.sha256(text).hexdigest() for name, text in _sources().items()}
    return [sources, _FLAGS, system, features]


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
    if chosen := environment.CXX.read():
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

    sources = _sources()
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
    # Compiled one by one, the files would spend most of their time on the same standard headers.
    names = sorted(name for name in sources if name.endswith(".cpp"))
    parts = [f"part{number}" for number in range(_PARTS)]
    for number, part in enumerate(parts):
        includes = "".join(f'#include "{name}"\n' for name in names[number::_PARTS])
        (folder / f"{part}.cpp").write_text(includes, "utf-8")
    pool, progress = ThreadPoolExecutor(settings.host_threads()), Progress(_PARTS, in_logs=False)
    try:
        running = {pool.submit(run, *_FLAGS, "-I.", "-pipe", "-c", f"{p}.cpp", "-o", f"{p}.o") for p in parts}
        while running:
            ended, running = wait(running, _REDRAW_SECONDS, FIRST_EXCEPTION)
            for each in ended:
                each.result()
            progress.show(_PARTS - len(running), "compiling the CPU device")
    finally:
        progress.close()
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
