"""CUDA C++ to PTX, with NVRTC."""

import ctypes
import functools
import os
import re
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from ptxwheel.targets import Target
from ptxwheel_build.compile.ansi_paths import AnsiPaths, main_file
from ptxwheel_build.compile.compiler import Output, Rejected, Request, read_output
from ptxwheel_build.compile.cpp_parser import constexpr_lines
from ptxwheel_build.compile.local_paths import without_local_paths
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE, Toolchain, find_toolchain
from ptxwheel_build.errors import BuildError

# NVRTC documents no -Xcudafe, which passes an option to its C++ front end. Its release is pinned, and the
# tests cover each use.
_FIXED_OPTIONS: tuple[str, ...] = (
    "-frandom-seed=ptxwheel",  # or the names of internal symbols would vary
    # The rest is what nvcc has without being asked.
    "--pre-include=ptxwheel/prelude.h",
    "-Xcudafe=--extended-lambda",
    "--device-int128",
    "-D__SIZEOF_INT128__=16",  # or the standard traits and limits would not know that type
)
_EPILOGUE = ""
if os.name == "nt":
    # One wheel serves every system, so `long` has 64 bits wherever it is built.
    _FIXED_OPTIONS += ("-Xcudafe=--force-lp64", "-D__LP64__=1", "-Xcudafe=-U_WIN64")
    _FIXED_OPTIONS += ("--pre-include=ptxwheel/windows/before.h",)
    _EPILOGUE = "\n#include <ptxwheel/windows/after.h>\n"
_BUILT_IN_HEADER = "__nv_nvrtc_builtin_header.h"
_AFTER_BUILT_IN_HEADER = re.compile(rf'\n#line \d+ "(?!{re.escape(_BUILT_IN_HEADER)}")')
_LAST_MARKER = '\n#line 1 "__nv_name_map"\n'
_UNANNOTATED = r"(?m)^(.*)\((\d+)\): error: A (?:function|namespace scope variable) without .*"
# The errors which show that a source needs a part of the stand-in headers that most do not.
_NEEDS_OWN_POW = r'function "pow\(const (float|double) &, const int &\)"'
_NEEDS_OWN_LIMITS = r"error: .*specializ.*\n.*\bnumeric_limits\b"
_OWN_POW, _OWN_LIMITS = "-DPTXWHEEL_OWN_POW=", "-DPTXWHEEL_OWN_LIMITS"
_loading = threading.Lock()


class Nvrtc:
    name = "nvrtc"
    reads_system_headers = False

    def __init__(self) -> None:
        self.toolchain = find_toolchain()
        self.identity = repr((self.toolchain.identity, _FIXED_OPTIONS))
        self._paths = AnsiPaths()

    def capabilities(self) -> list[Target]:
        return [Target(*divmod(number, 10)) for number in _load(self.toolchain).nvrtcGetSupportedArchs()[1]]

    def preprocess(self, request: Request) -> str:
        with tempfile.TemporaryDirectory(prefix=".ptxwheel-", dir=".") as folder:
            output = Path(Path(folder).name, "module.ii")  # relative, so that it is ASCII
            # With no PTX to give, NVRTC reports a failure even when all went well.
            _, log = self._run(request, "", ["-Xcudafe=-E", f"-Xcudafe=--output={output}"])
            if re.search(r"(?m)^\S.*\berror(?: #[\w-]+)?:", log) or not output.exists():
                raise Rejected(log)
            text = self._paths.restored(read_output(output))
        # Later targets only add declarations to the built-in header, so it says nothing about this source.
        rest = text.partition(f'\n#line 1 "{_BUILT_IN_HEADER}"\n')[2]
        if not (after := _AFTER_BUILT_IN_HEADER.search(rest)) or _LAST_MARKER not in rest:
            raise BuildError(
                f"The text that NVRTC {self.toolchain.release} preprocessed is cut short, or lacks its usual "
                f"line markers. Check that the temporary folder has room. {INSTALL_ADVICE}"
            )
        return rest[after.start() :]

    def _run_on_demand(self, request: Request, appendix: str, options: list[str]) -> tuple[str | None, str]:
        ptx, log = self._run(request, appendix, options)
        if re.search(_NEEDS_OWN_LIMITS, log) and _OWN_LIMITS not in options:
            return self._run_on_demand(request, appendix, [*options, _OWN_LIMITS])
        if re.search(_NEEDS_OWN_POW, log) and not any(each.startswith(_OWN_POW) for each in options):
            # It is nowhere in the source and as long as "pow", so it can be changed back, even in a symbol.
            text = self.preprocess(request) + appendix
            alias = next(name for a in ascii_uppercase for b in "zyxw" if (name := f"q{a}{b}") not in text)
            ptx, log = self._run_on_demand(request, appendix, [*options, _OWN_POW + alias])
            return ptx and ptx.replace(alias, "pow"), log.replace(alias, "pow")
        return ptx, log

    def compile(self, request: Request, appendix: str) -> Output:
        """NVRTC refuses a function with no `__device__` unless it is told to assume one.

        That suits `constexpr` functions, which nvcc lets kernels call, and a library's own helpers.
        """
        ptx, log = self._run_on_demand(request, appendix, [])
        if ptx is None and (places := re.findall(_UNANNOTATED, log)):
            own = {(os.path.normpath(file), int(line)) for file, line in places if not os.path.isabs(file)}
            if not own or own <= constexpr_lines(self.preprocess(request)):
                ptx, log = self._run_on_demand(request, appendix, ["-default-device"])
        if ptx is None:
            raise Rejected(log)
        folders = self._outer_folders(request)
        return Output(without_local_paths(ptx, [*folders, *map(Path.absolute, folders), Path.cwd()]), log)

    def _outer_folders(self, request: Request) -> list[Path]:
        return [self._paths.reachable(folder) for folder in (*self.toolchain.include, *request.libraries)]

    def _run(self, request: Request, appendix: str, options: Sequence[str]) -> tuple[str | None, str]:
        """The PTX, or None, and the log."""
        nvrtc = _load(self.toolchain)
        self._paths.prepare()
        folders = [*request.include, *(folder.as_posix() for folder in self._outer_folders(request))]
        words = [
            f"-arch={request.target.compute}",
            *_FIXED_OPTIONS,
            *(["-rdc=true"] if request.relocatable else []),
            *request.options,
            *options,
            # Without the last slash, __FILE__ would have a backslash on Windows.
            *(f"-I{folder}/" for folder in folders),
        ]
        name, text = main_file(request.source)
        status, program = nvrtc.nvrtcCreateProgram(text + (_EPILOGUE + appendix).encode(), name, 0, [], [])
        if status:
            raise BuildError(f"NVRTC did not start: {status.name}.")
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(words), list(map(os.fsencode, words)))
            log = self._paths.restored(
                _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            )
            if status:
                return None, log or status.name
            return _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _fetch(get_size: Any, get: Any, program: Any) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace").replace("\r\n", "\n")


def _load(toolchain: Toolchain) -> Any:
    with _loading:
        return _load_once(toolchain)


@functools.cache
def _load_once(toolchain: Toolchain) -> Any:
    try:
        # cuda-python then takes the copy that is already loaded.
        ctypes.CDLL(str(toolchain.compiler))
        # On Windows NVRTC cannot load this part of itself from a folder outside the ANSI code page.
        for built_ins in toolchain.compiler.parent.glob("nvrtc-builtins*.dll"):
            ctypes.CDLL(str(built_ins))
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise BuildError(f"Cannot load NVRTC through cuda-python 12: {error}. {INSTALL_ADVICE}") from None
    if not toolchain.release.startswith(f"{major}.{minor}."):
        raise BuildError(
            f"cuda-python loaded NVRTC {major}.{minor} in place of {toolchain.compiler}. Build with "
            "isolation, or in an environment that has cuda-bindings 12."
        )
    return nvrtc
