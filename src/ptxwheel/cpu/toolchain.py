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


def digest_of(folder: Path, pattern: str) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).hexdigest()


@functools.cache
def identity() -> list[object]:
    """All that decides whether a compiled core suits this process."""
    try:
        with open("/proc/cpuinfo") as file:
            features = re.findall(r"(?m)^(?:flags|Features)\s*:(.*)", file.read(1 << 14))[:1]
    except OSError:
        features = [platform.processor(), platform.node()]
    system = [sys.platform, platform.machine(), *platform.libc_ver()]
    return [digest_of(SOURCES, "*.?pp"), _FLAGS, system, features]


def _compilers() -> Iterator[list[str]]:
    if chosen := os.environ.get("CXX", "").strip():
        yield shlex.split(chosen)
    else:
        found = filter(None, map(shutil.which, ("c++", "g++", "clang++")))
        yield from ([path] for path in {os.path.realpath(path): path for path in found}.values())
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "c++"]


def _compile_with(compiler: list[str], folder: Path) -> bytes:
    def run(*arguments: str | Path) -> None:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True, errors="replace")

    # Compiled one by one, the files would spend most of their time on the same standard headers.
    files = sorted(SOURCES.glob("*.cpp"), key=lambda path: path.name)
    sources = [folder / f"part{part}.cpp" for part in range(_PARTS)]
    for part, source in enumerate(sources):
        source.write_text("".join(f'#include "{path.name}"\n' for path in files[part::_PARTS]))
    objects = [folder / f"{source.stem}.o" for source in sources]
    pool = ThreadPoolExecutor(settings.host_threads())
    try:
        list(
            pool.map(
                lambda source, output: run(*_FLAGS, f"-I{SOURCES}", "-c", source, "-o", output),
                sources,
                objects,
            )
        )
    finally:
        pool.shutdown(cancel_futures=True)
    link: list[str | Path] = ["-shared", "-O2", "-s", *objects, "-o", folder / "core.so"]
    # With its own C++ library, the core does not care which one the process has loaded already.
    own_library = ["-static-libstdc++", "-Wl,--exclude-libs,ALL"] if sys.platform == "linux" else []
    try:
        run(*link, *own_library)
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
