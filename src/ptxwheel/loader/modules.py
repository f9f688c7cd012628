"""Has a device load a module: whole, or if it is large, only the functions that a program asks for."""

import threading
import time
from typing import TYPE_CHECKING, Any

from ptxwheel.devices import ComputeDevice, LoadedCode
from ptxwheel.devices.programs import ModuleSource, NeedsWholeModuleError, Program
from ptxwheel.launch.module import Module
from ptxwheel.loader import forks
from ptxwheel.logs import log
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.launch.function import Function


# Below these, assembling the whole module takes little longer than one function, and serves them all.
_FEWEST_FUNCTIONS = 4
_FEWEST_PTX_BYTES = 64 << 10


def open_module(source: ModuleSource, device: ComputeDevice) -> Module:
    """Load a module now, unless it is large and would have to be assembled."""
    info = source.info
    is_large = len(info.functions) >= _FEWEST_FUNCTIONS and info.ptx_bytes >= _FEWEST_PTX_BYTES
    if is_large and source.target.format == "ptx" and not device.is_cached(source):
        return LargeModule(source, device)
    return load_module(source, device)


def load_module(source: ModuleSource, device: ComputeDevice) -> Module:
    started = time.perf_counter()
    program = device.program(source)
    seconds = time.perf_counter() - started
    machine = Target(*device.arch.capability, source.target.suffix, device.arch.format)
    log.info(
        "loaded %s for %s: origin %s, assembler %s, %.1f ms",
        *(source, machine.machine_name, program.origin, program.made_by, seconds * 1e3),
        extra={
            "kernel": source.shipped.kernel,
            "kernel_module": source.info.name,
            "origin": program.origin,
            "assembler": program.made_by,
            "seconds": seconds,
        },
    )
    return Module(source.info, program, device)


class LargeModule(Module):
    """`function` loads that function alone. Whatever concerns the whole module assembles all of it."""

    def __init__(self, source: ModuleSource, device: ComputeDevice) -> None:
        super().__init__(source.info, Program(b"", ""), device)
        self._source = source
        self._parts: dict[str, Module] = {}  # by symbol, and the whole module under ""
        self._locks: dict[str, threading.Lock] = {}

    def __repr__(self) -> str:
        return f"<Module {self.info.name}, loaded one kernel at a time>"

    @property
    def origin(self) -> str:
        """Where the code that was loaded last came from."""
        return [*self._parts.values()][-1].origin if self._parts else self.whole().origin

    @property
    def cubin(self) -> bytes | None:
        return self.whole().cubin

    def load(self, device: Any = None) -> LoadedCode:
        return self.whole().load(device)

    def function(self, name: str) -> "Function":
        if name not in self._functions:
            symbol = self.info.function(name).symbol
            part = self._parts.get(symbol) or self._parts.get("") or self._part(symbol)
            self._functions.setdefault(name, part.function(name))
        return self._functions[name]

    def whole(self) -> Module:
        return self._parts.get("") or self._part("")

    def _part(self, symbol: str) -> Module:
        try:
            with forks.postponed(), self._locks.setdefault(symbol, threading.Lock()):
                if symbol not in self._parts:
                    self._parts[symbol] = load_module(self._source.of_function(symbol), self._device)
        except NeedsWholeModuleError:
            return self.whole()
        return self._parts[symbol]
