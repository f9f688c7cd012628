"""Finds Slang's compiler in its makers' wheel, and runs it."""

import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ptxwheel import environment
from ptxwheel_build.errors import BuildError

REQUIREMENT = "slangpy==0.43.1"
"""The `slang` extra names it too. `lack_of_a_wheel` describes this release."""

# C's layout is that of a CUDA kernel's parameters, and of a ctypes structure.
OPTIONS = (
    *("-target", "spirv", "-profile", "spirv_1_5", "-fvk-use-entrypoint-name", "-fvk-use-c-layout"),
    "-Wno-41012",  # "profile implicitly upgraded", which any extension causes
)
_PROCESSORS = {"linux": ("x86_64", "aarch64"), "win32": ("amd64",), "darwin": ("arm64",)}
_NO_ENTRY_POINT = "E57004"


class Compiled(NamedTuple):
    code: bytes
    log: str
    files: list[str]
    """All that the compiler read."""


def lack_of_a_wheel() -> str | None:
    """What this machine is that Slang's wheels are not for, if anything."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 15):
        return f"{platform.python_implementation()} {platform.python_version()}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "free-threaded Python"
    if platform.machine().lower() not in _PROCESSORS.get(sys.platform, ()) or sys.maxsize < 1 << 32:
        return f"{platform.system()} on {platform.machine()}"
    if sys.platform == "linux":
        name, release = platform.libc_ver()
        return "Linux without glibc 2.34" if name != "glibc" or _numbers(release) < [2, 34] else None
    return "macOS before 26" if sys.platform == "darwin" and _numbers(platform.mac_ver()[0]) < [26] else None


def _numbers(release: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", release)))


class Slang:
    def __init__(self, library: Path, release: str) -> None:
        self._library = library
        self.identity = f"slangpy {release}"

    def compile(self, arguments: Sequence[str], folder: Path) -> Compiled:
        """Paths start at `folder`. Raises BuildError with the compiler's messages."""
        script = Path(os.path.abspath(__file__)).with_name("slang_process.py")
        # A driver may crash on invalid SPIR-V, which Slang sometimes writes and by default does not check.
        variables = {**environment.everything(), "SLANG_RUN_SPIRV_VALIDATION": "1"}
        with tempfile.TemporaryDirectory(prefix="ptxwheel-") as scratch:
            output = Path(scratch, "shader.spv")
            command = [sys.executable, "-I", "-S", str(script), str(self._library), str(output), *arguments]
            done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, check=False)
            errors = done.stderr.decode(errors="replace").strip()
            if done.returncode:
                raise BuildError(f"Slang ({self.identity}) crashed with status {done.returncode}.\n{errors}")
            result = json.loads(done.stdout.splitlines()[-1])
            log = result["log"].replace("\r\n", "\n").strip()
            if not result["failed"]:
                own = self._library.parent.resolve()  # with Slang's standard modules
                paths = ((folder / name).resolve() for name in result["files"])
                files = [
                    _named_from(folder.resolve(), path) for path in paths if not path.is_relative_to(own)
                ]
                return Compiled(output.read_bytes(), log, files)
        if _NO_ENTRY_POINT in log:
            raise BuildError(
                'It has no entry point. Mark a function with [shader("compute")] and [numthreads(64, 1, 1)].'
            )
        raise BuildError(f"{log}\n{errors}".strip())


def _named_from(root: Path, path: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def find_slang() -> Slang | None:
    """None if it is not installed. `slangpy` itself, which is slow to import, is not needed."""
    from importlib import metadata

    try:
        distribution = metadata.distribution("slangpy")
    except metadata.PackageNotFoundError:
        return None
    folder = Path(os.path.abspath(str(distribution.locate_file("slangpy"))))
    libraries = sorted([*folder.glob("libslang-compiler.*"), *folder.glob("slang-compiler.dll")])
    if not libraries:
        raise BuildError(
            f"slangpy {distribution.version} has no compiler in {folder}. Install {REQUIREMENT}."
        )
    return Slang(libraries[0], distribution.version)
