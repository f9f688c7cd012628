"""A module of many kernels, of which only those that a program asks for are assembled."""

import threading
from typing import Any

from ptxwheel.bundle import ModuleInfo
from ptxwheel.devices import DeviceId, LoadedCode
from ptxwheel.launch.function import Function
from ptxwheel.launch.module import Module
from ptxwheel.loader import forks
from ptxwheel.loader.loading import Load
from ptxwheel.loader.module_text import NeedsWholeModuleError

# Below these, assembling the whole module takes little longer than one kernel, and serves them all.
_FEWEST_KERNELS = 4
_FEWEST_PTX_BYTES = 64 << 10


def open_module(load: Load, info: ModuleInfo, device: DeviceId | None) -> Module:
    """Load a module now, unless it is large and would have to be assembled."""
    is_large = len(info.functions) >= _FEWEST_KERNELS and info.ptx_bytes >= _FEWEST_PTX_BYTES
    return LargeModule(load, info, device) if is_large and not load.is_cached() else load.run()


class LargeModule(Module):
    """`function` loads that kernel alone. Whatever concerns the whole module assembles all of it."""

    def __init__(self, load: Load, info: ModuleInfo, device: DeviceId | None) -> None:
        super().__init__(info, b"", "", device)
        self._load = load
        self._parts: dict[str | None, Module] = {}  # by kernel symbol, and the whole module under None
        self._locks: dict[str | None, threading.Lock] = {}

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

    def function(self, name: str) -> Function:
        if name not in self._functions:
            symbol = self.info.function(name).symbol
            part = self._parts.get(symbol) or self._parts.get(None) or self._part(symbol)
            self._functions.setdefault(name, part.function(name))
        return self._functions[name]

    def whole(self) -> Module:
        return self._parts.get(None) or self._part(None)

    def _part(self, symbol: str | None) -> Module:
        try:
            with forks.postponed(), self._locks.setdefault(symbol, threading.Lock()):
                if symbol not in self._parts:
                    self._parts[symbol] = self._load.of_kernel(symbol).run()
        except NeedsWholeModuleError:
            return self.whole()
        return self._parts[symbol]
