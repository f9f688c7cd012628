"""Assembles PTX with the driver's own linker, loads code into contexts, and writes a module's variables."""

import ctypes
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ptxwheel.driver.api import JitLog, call, cuda, failure
from ptxwheel.driver.context import context_id, in_context, outside_capture
from ptxwheel.driver.entry_point import EntryPoint
from ptxwheel.driver.streams import is_capturing
from ptxwheel.errors import ArgumentError, DriverError

# The ptxas options that the driver's compiler also has. A missing number means 1.
_JIT_OPTIONS = {
    r"--?maxrregcount[= ](\d+)": "CU_JIT_MAX_REGISTERS",
    r"(?:-O|--opt-level[= ])(\d)": "CU_JIT_OPTIMIZATION_LEVEL",
    r"-lineinfo|--generate-line-info": "CU_JIT_GENERATE_LINE_INFO",
    r"-g|--device-debug": "CU_JIT_GENERATE_DEBUG_INFO",
}


def jit_options(options: Iterable[str]) -> dict[Any, object]:
    """Translate ptxas options for the driver. One that the driver lacks is an error."""
    translated: dict[Any, object] = {}
    for option in options:
        for pattern, name in _JIT_OPTIONS.items():
            if match := re.fullmatch(pattern, option):
                translated[getattr(cuda().CUjit_option, name)] = int(match[1]) if match.groups() else 1
                break
        else:
            message = f"the driver's compiler has no option like {option}: use ptxas"
            raise DriverError(message, "CUDA_ERROR_NOT_SUPPORTED")
    return translated


def link(ptx: str | bytes, device: int, options: Iterable[str] = ()) -> bytes:
    """Assemble PTX for a device. `options` are spelt as for ptxas. Threads link in parallel."""
    text = (ptx.encode() if isinstance(ptx, str) else ptx) + b"\0"
    return in_context(device, outside_capture, _link, text, jit_options(options))


def _link(text: bytes, options: dict[Any, object]) -> bytes:
    cu, log = cuda(), JitLog()
    settings = log.options | options
    state = call(cu.cuLinkCreate, len(settings), list(settings), list(settings.values()))
    try:
        kind = cu.CUjitInputType.CU_JIT_INPUT_PTX
        (status,) = cu.cuLinkAddData(state, kind, text, len(text), b"module.ptx", 0, [], [])
        log.check(status, "cuLinkAddData")
        status, address, size = cu.cuLinkComplete(state)
        log.check(status, "cuLinkComplete")
        return ctypes.string_at(address, size)
    finally:
        cu.cuLinkDestroy(state)


class LoadedModule:
    """A cubin, or PTX, on one device. It is loaded again into each context that launches it.

    It is never unloaded, because a captured graph may use it for as long as the context lives.
    """

    def __init__(self, image: bytes, device: int, options: Iterable[str] = ()) -> None:
        self.device = device
        self._image = image
        self._options = jit_options(options)
        self._handles: dict[int, Any] = {}

    def handle(self, context_id: int) -> Any:
        """Return the driver's module in the current context, whose ID is given."""
        if context_id not in self._handles:
            outside_capture(self._load, context_id)
        return self._handles[context_id]

    def _load(self, context_id: int) -> None:
        # No lock is held, since compiling PTX takes long and a race only loads a spare copy.
        cu, log = cuda(), JitLog()
        settings = log.options | self._options
        status, handle = cu.cuModuleLoadDataEx(
            self._image, len(settings), list(settings), list(settings.values())
        )
        log.check(status, f"loading a module on GPU {self.device}")
        if self._handles.setdefault(context_id, handle) is not handle:
            cu.cuModuleUnload(handle)

    def entry(self, symbol: str, offsets: Sequence[int], size: int) -> EntryPoint:
        return EntryPoint(self, symbol, offsets, size)

    def write(self, symbol: str, data: bytes, stream: int) -> None:
        """Set a variable in stream order. The driver has copied the bytes by the time this returns."""
        if is_capturing(self.device, stream):
            raise ArgumentError(
                f"A graph cannot hold the host's value for {symbol}: write it before the capture."
            )
        in_context(self.device, outside_capture, self._write, symbol, data, stream)

    def _write(self, symbol: str, data: bytes, stream: int) -> None:
        cu = cuda()
        status, address, size = cu.cuModuleGetGlobal(self.handle(context_id()), symbol.encode())
        if status.name == "CUDA_ERROR_NOT_FOUND":
            raise ArgumentError(
                f"The module has no variable {symbol!r}. Declare it __constant__ or __device__, "
                "outside any namespace, and use it in a kernel."
            )
        if status:
            raise failure(status, f"looking up the variable {symbol}")
        if len(data) != size:
            raise ArgumentError(
                f"{symbol} has {size} bytes and the value {len(data)}: match its type and size."
            )
        call(cu.cuMemcpyHtoDAsync, address, data, size, stream)


def load_module(image: bytes, device: int, options: Iterable[str] = ()) -> LoadedModule:
    """Hand a cubin or PTX to the driver now. `options` apply to PTX, and are spelt as for ptxas."""
    module = LoadedModule(image, device, options)
    in_context(device, lambda: module.handle(context_id()))
    return module
