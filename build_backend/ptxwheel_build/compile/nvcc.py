"""CUDA C++ to PTX, with nvcc, which also reads the host code in a file and leaves it out."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ptxwheel import environment
from ptxwheel.targets import Target, parse_targets
from ptxwheel_build.compile.compiler import Output, Rejected, Request, read_output
from ptxwheel_build.compile.local_paths import without_local_paths, without_path_hash
from ptxwheel_build.compile.toolchain import OWN_HEADERS, find_nvcc_toolchain
from ptxwheel_build.errors import BuildError

_FIXED_OPTIONS = ("-frandom-seed=1", "--extended-lambda", "--expt-relaxed-constexpr")
# Each would add options or headers that the project does not state.
_IGNORED_VARIABLES = (
    "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "INCLUDES",
    "SYSTEM_INCLUDES", "CUDAFE_FLAGS", "DEPENDENCIES_OUTPUT",
)  # fmt: skip
_HOST_COMPILERS = ("cl",) if os.name == "nt" else ("g++", "clang++")
_MAIN = "ptxwheel_main.cu"


class Nvcc:
    name = "nvcc"
    reads_system_headers = True

    def __init__(self) -> None:
        self.toolchain = find_nvcc_toolchain()
        self.host_compiler = _find_host_compiler()
        # cl has no such option, and starts with its version when it is given none.
        asking = [] if os.name == "nt" else ["--version"]
        host_version = _answer(self.host_compiler, *asking).partition("\n")[0]
        self.identity = repr((self.toolchain.identity, _FIXED_OPTIONS, host_version))

    def capabilities(self) -> list[Target]:
        return list(parse_targets(_answer(str(self.toolchain.compiler), "--list-gpu-arch")))

    def preprocess(self, request: Request) -> str:
        return self._run("-E", request, "")[0]

    def compile(self, request: Request, appendix: str) -> Output:
        ptx, log = self._run("-ptx", request, appendix)
        folders = [*self.toolchain.include, *request.libraries, Path.cwd()]
        ptx = without_local_paths(without_path_hash(ptx, _MAIN), folders)
        return Output(ptx, log, "long long" if os.name == "nt" else "long")

    def _run(self, stage: str, request: Request, appendix: str) -> tuple[str, str]:
        """The main file holds only the appendix. The source is included before it."""
        with tempfile.TemporaryDirectory(prefix="ptxwheel-") as name:
            folder = Path(name).resolve()
            (folder / _MAIN).write_bytes(appendix.encode())
            # The stand-ins beside it would hide the host's real headers.
            shutil.copy(OWN_HEADERS / "ptxwheel.cuh", folder)
            include = (*request.include, folder, *self.toolchain.include, *request.libraries)
            done = execute(
                [
                    *(str(self.toolchain.compiler), stage, f"-arch={request.target.compute}"),
                    *(f"-ccbin={self.host_compiler}", *_FIXED_OPTIONS),
                    *(["-rdc=true"] if request.relocatable else []),
                    *map(_escaped, request.options),
                    *(_escaped(f"-I{path}") for path in include),
                    *(
                        "-include",
                        _escaped(request.source),
                        str(folder / _MAIN),
                        "-o",
                        str(folder / "output"),
                    ),
                ]
            )
            log = re.sub(r"(?m)(^|from )\./", r"\1", done.stdout.replace(f"{folder}{os.sep}", ""))
            if done.returncode:
                raise Rejected(log.strip() or f"nvcc ended with status {done.returncode}.")
            quoted = f"{folder}{os.sep}".replace("\\", "\\\\")
            return read_output(folder / "output").replace(quoted, ""), log


def _escaped(word: str) -> str:
    """nvcc splits the value of these options at commas, and gives it to a shell between double quotes."""
    if re.search(r"[$`]|^-D.*\\", word):
        raise BuildError(
            f"nvcc would let a shell change {word}. Write such a define in a header, "
            "and keep $ and ` out of paths."
        )
    if word.startswith(("-D", "-I")) or not word.startswith("-"):
        return word.replace(",", "\\,")
    return word


def _find_host_compiler() -> str:
    """nvcc has it preprocess each file, and uses its standard headers."""
    if chosen := environment.NVCC_CCBIN.read():
        if found := shutil.which(chosen) or shutil.which(_HOST_COMPILERS[0], path=chosen):
            return os.path.abspath(found)
        raise BuildError(
            f"NVCC_CCBIN={chosen} is not a C++ compiler. Name one, or unset it to use {_HOST_COMPILERS[0]}."
        )
    for name in _HOST_COMPILERS:
        if found := shutil.which(name):
            return os.path.abspath(found)
    remedy = "Build in Visual Studio's x64 prompt" if os.name == "nt" else "Install one (`apt install g++`)"
    raise BuildError(
        f'`compiler = "nvcc"` needs a host C++ compiler, and there is no {" or ".join(_HOST_COMPILERS)} on '
        f"PATH. {remedy}, or name one with NVCC_CCBIN."
    )


def _answer(*command: str) -> str:
    """What a tool says about itself."""
    done = execute(list(command))
    if done.returncode or not done.stdout.strip():
        raise BuildError(
            f"`{' '.join(command)}` gave no answer (status {done.returncode}). Reinstall that program.\n"
            f"{done.stdout}".strip()
        )
    return done.stdout


def execute(
    command: list[str], folder: Path | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    kept = {name: value for name, value in environment.everything().items() if name not in _IGNORED_VARIABLES}
    return subprocess.run(
        command,
        cwd=folder,
        env=kept | {"LC_ALL": "C"} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
