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
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from pathlib import Path

from ptxwheel import environment
from ptxwheel.cpu import settings
from ptxwheel.errors import NoDeviceError
from ptxwheel.progress import Progress

log = logging.getLogger("ptxwheel")

SOURCES = Path(__file__).parent / "core"
_FLAGS = ["-std=c++17", "-ftree-vectorize", "-g0", "-fPIC", "-fvisibility=hidden", "-w"]
_FLAGS += ["-nostdinc++", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"]  # see core/basics.hpp
# Results must not depend on what the host's compiler would fuse or reorder.
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-fwrapv"]
_FLAGS += (
    ["-march=native", "-mprefer-vector-width=512"]
    if platform.machine().lower() in ("x86_64", "amd64")
    else []
)
# Passes that cost g++ a tenth of its time and gain nothing here. clang ignores these flags.
_FLAGS += ["-fno-schedule-insns2", "-fno-gcse", "-fno-tree-vrp", "-fno-ipa-cp"]
# Only these run faster at -O2 than at -O1, which compiles in two thirds of the time.
_WORTH_O2 = (
    "instructions/matrices/", "instructions/memory/", "machine/addresses", "machine/cluster",
    "machine/global_races", "machine/memory", "machine/races", "machine/undefined",
    "machine/warp", "instructions/tcgen05/products",
)  # fmt: skip
_MOST_PARTS = 6  # of each level
_REDRAW_SECONDS = 0.5
# The core calls nothing in the compiler's C++ library, so it should not depend on finding it.
_OWN_LIBRARY = {"linux": ["-static-libstdc++"], "win32": ["-static"]}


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
    return [sources, _FLAGS, _WORTH_O2, system, features]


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
        yield [sys.executable, "-m", "ziglang", "cc"]  # its c++ would first build a C++ library


def _parts(sources: Mapping[str, bytes]) -> Iterator[tuple[str, list[str]]]:
    """The level of optimisation and the files of each translation unit, with about one for each thread."""
    count = min(max(settings.host_threads(), 2), _MOST_PARTS)
    names = sorted((name for name in sources if name.endswith(".cpp")), key=lambda n: (-len(sources[n]), n))
    # The faster come first, since the linker keeps the first copy of an inline function.
    for level, is_worth_o2 in (("-O2", True), ("-O1", False)):
        files = [name for name in names if name.startswith(_WORTH_O2) == is_worth_o2]
        yield from ((level, files[number::count]) for number in range(count))


def _show_until_done(running: set[Future[None]], progress: Progress, last_step: int) -> None:
    while running:
        ended, running = wait(running, _REDRAW_SECONDS, FIRST_EXCEPTION)
        for each in ended:
            each.result()
        progress.show(last_step - len(running), "compiling the CPU device")


def _compile_with(compiler: list[str], folder: Path) -> bytes:
    """The compiler is given only relative names, as on Windows it may be unable to open other paths."""

    def run(*arguments: str) -> None:
        subprocess.run(
            [*compiler, *arguments], cwd=folder, check=True, capture_output=True, text=True, errors="replace"
        )

    def link(objects: list[str]) -> None:
        command = ["-shared", "-O2", "-s", *objects, "-o", "core.so"]
        try:
            run(*_OWN_LIBRARY.get(sys.platform, []), *command)  # after -shared, -static makes zig archive
        except subprocess.CalledProcessError:
            run(*command)

    sources = _sources()
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
    commands = {}
    for number, (level, files) in enumerate(_parts(sources)):
        (folder / f"part{number}.cpp").write_text("".join(f'#include "{name}"\n' for name in files), "utf-8")
        commands[f"part{number}.o"] = *_FLAGS, level, "-I.", "-pipe", "-c", f"part{number}.cpp"
    pool = ThreadPoolExecutor(settings.host_threads())
    progress = Progress(len(commands) + 1, in_logs=False)
    try:
        running = {pool.submit(run, *command, "-o", output) for output, command in commands.items()}
        _show_until_done(running, progress, len(commands))
        _show_until_done({pool.submit(link, list(commands))}, progress, len(commands) + 1)
    finally:
        progress.close()
        pool.shutdown(cancel_futures=True)
    return (folder / "core.so").read_bytes()


def compile_core() -> bytes:
    """The core as a shared library."""
    failures = []
    for compiler in _compilers():
        log.warning(
            "compiling the CPU device with %s; this happens once, and takes some seconds",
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
