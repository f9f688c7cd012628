"""CUDA C++ to PTX, with NVRTC."""

import ctypes
import functools
import os
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ptxwheel.targets import Target
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.diagnostics import explain, without_noise
from ptxwheel_build.compile.sources import Sources, in_memory
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE, Toolchain
from ptxwheel_build.errors import BuildError

_FIXED_OPTIONS = (
    "-frandom-seed=ptxwheel",  # or the names of internal symbols would vary
    "--pre-include=math.h",  # as nvcc does
)
_loading = threading.Lock()


class _Rejected(Exception):
    """Holds the compiler's log."""


class Compiled(NamedTuple):
    ptx: str
    log: str
    was_cached: bool


def compile_ptx(
    toolchain: Toolchain, cache: BuildCache, sources: Sources, options: Sequence[str], target: Target
) -> Compiled:
    """A failure raises BuildError with the compiler's log, and is not cached."""
    options = [f"-arch={target.compute}", *_FIXED_OPTIONS, *options]
    was_cached = True

    def run() -> bytes:
        nonlocal was_cached
        was_cached = False
        try:
            ptx, log = _compile_as_nvcc_would(toolchain, sources, options)
        except _Rejected as error:
            raise BuildError(explain(str(error), options)) from None
        return f"{log}\0{_without_local_paths(ptx, toolchain)}".encode()

    log, _, ptx = (
        cache.get(["nvrtc", toolchain.identity, sources.digest, options], run).decode().partition("\0")
    )
    return Compiled(ptx, log, was_cached)


def check_targets(toolchain: Toolchain, cache: BuildCache, targets: Iterable[Target]) -> None:
    def ask() -> bytes:
        return bytes(_load(toolchain).nvrtcGetSupportedArchs()[1])

    known = [Target(*divmod(number, 10)) for number in cache.get(["archs", toolchain.identity], ask)]
    if lacking := [str(target) for target in targets if Target(*target.capability) not in known]:
        raise BuildError(
            f"NVRTC {toolchain.nvrtc_release} cannot compile for {', '.join(lacking)}. Choose from: "
            f"{', '.join(map(str, known))}. Later GPUs run the PTX of an earlier target."
        )


def _compile_as_nvcc_would(toolchain: Toolchain, sources: Sources, options: Sequence[str]) -> tuple[str, str]:
    """nvcc lets device code use plain `constexpr` functions. NVRTC calls them host code unless it is told."""
    try:
        return _compile(toolchain, sources, options)
    except _Rejected as error:
        pattern = r"(?m)^(.*)\((\d+)\): error: A (?:function|namespace scope variable) without .*\n(.*)"
        declarations = [
            _lines_leading_to(sources, name, int(number)) + line
            for name, number, line in re.findall(pattern, str(error))
        ]
        if not declarations or not all(re.search(r"\bconst(expr|eval)\b", text) for text in declarations):
            raise
    return _compile(toolchain, sources, [*options, "-default-device"])


def _lines_leading_to(sources: Sources, name: str, number: int) -> str:
    """The part of a declaration that stands above the line that the compiler quotes."""
    above = sources.files.get(in_memory(name), "").split("\n")[1:number]  # the first is our #line
    code = "\n".join(re.sub(r"//.*|^\s*#.*", "", line) for line in above)
    return re.split(r"[;{}]|\*/", code)[-1] + "\n"


def _compile(toolchain: Toolchain, sources: Sources, options: Sequence[str]) -> tuple[str, str]:
    nvrtc = _load(toolchain)
    main = in_memory(sources.main)
    headers = {name: text for name, text in sources.files.items() if name != main}
    arguments = [os.fsencode(word) for word in [*options, *(f"-I{path}" for path in toolchain.include)]]
    status, program = nvrtc.nvrtcCreateProgram(
        sources.files[main].encode(),
        os.fsencode(main),
        len(headers),
        [text.encode() for text in headers.values()],
        [os.fsencode(name) for name in headers],
    )
    if status:
        raise BuildError(f"NVRTC did not start: {status.name}.")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        log = without_noise(log)
        if status:
            raise _Rejected(log.replace(in_memory(""), "") or status.name)
        return _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(get_size: Any, get: Any, program: Any) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")


def _without_local_paths(ptx: str, toolchain: Toolchain) -> str:
    """`assert` and line information name files by where they happen to be on this machine."""
    prefixes = [os.fsencode(folder) + os.sep.encode() for folder in (*toolchain.include, Path.cwd())]

    def shorten(path: bytes) -> bytes:
        return next((path.removeprefix(prefix) for prefix in prefixes if path.startswith(prefix)), path)

    def as_array(match: re.Match[str]) -> str:
        text = bytes(map(int, match[2].split(", ")))
        short = shorten(text)
        return (
            f"{match[1]}[{len(short) + 1}] = {{{', '.join(map(str, short))}}}" if short != text else match[0]
        )

    def as_file(match: re.Match[str]) -> str:
        path = shorten(match[2].encode().decode("unicode_escape").encode("latin-1"))
        return match[1] + re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), path).decode() + '"'

    ptx = re.sub(r"(\.b8 \$str[\w$]*)\[\d+\] = \{([\d, ]+)\}", as_array, ptx)
    return re.sub(r'(\t\.file\s+\d+\s+")(.*)".*', as_file, ptx)


def _load(toolchain: Toolchain) -> Any:
    with _loading:
        return _load_once(toolchain)


@functools.cache
def _load_once(toolchain: Toolchain) -> Any:
    try:
        # cuda-python then takes the copy that is already loaded.
        ctypes.CDLL(str(toolchain.nvrtc))
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise BuildError(f"Cannot load NVRTC through cuda-python 12: {error}. {INSTALL_ADVICE}") from None
    if not toolchain.nvrtc_release.startswith(f"{major}.{minor}."):
        raise BuildError(
            f"cuda-python loaded NVRTC {major}.{minor} in place of {toolchain.nvrtc}. Build with isolation, "
            "or in an environment that has cuda-bindings 12."
        )
    return nvrtc
