"""What a device is asked to load, and what it makes of that."""

import functools
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, cast

from ptxwheel import ptx
from ptxwheel.bundle import Bundle, FunctionInfo, ModuleInfo
from ptxwheel.cache import Settings, Slot
from ptxwheel.cache.keys import code_digest, make_key
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.devices.interface import ComputeDevice, LoadedCode
    from ptxwheel.ptx.isolation import Isolator


class Shipped(Protocol):
    """A bundle, or a text that `load_ptx` was given."""

    kernel: str
    package: str
    distribution: str
    release: str

    def ptx(self, target: Target, name: str, constants: Mapping[str, object] | None = None) -> str: ...


class NeedsWholeModuleError(Exception):
    """A `__global__` function cannot be loaded without the others of its module."""


class ModuleSource:
    """One module with values for its constants. Nothing is unpacked or parsed until `text` is asked for."""

    def __init__(
        self, shipped: Shipped, target: Target, info: ModuleInfo, constants: Mapping[str, object]
    ) -> None:
        self.shipped, self.target, self.info = shipped, target, info
        self.constants = info.resolve(constants)
        self.identity = (
            shipped.package,
            shipped.kernel,
            info.name,
            info.digest,
            *info.complete(constants).values(),
        )
        """Differs between modules that must not share their variables, even if their code is the same."""
        self._whole, self._symbol = self, ""

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self.constants.items())
        name = f"{self.info.name}({constants})" if constants else self.info.name
        return "/".join(filter(None, (self.shipped.kernel, name, self._symbol)))

    def of_function(self, symbol: str) -> Self:
        """One `__global__` function alone. Its `text` may raise NeedsWholeModuleError."""
        import copy

        part = copy.copy(self)
        part._symbol = symbol
        return part

    def functions(self) -> list[FunctionInfo]:
        return [each for each in self.info.functions.values() if self._symbol in ("", each.symbol)]

    def text(self) -> str:
        """The PTX without the code that cannot run."""
        if isinstance(self.shipped, Bundle) and self.shipped.is_analysed():
            text = self.shipped.live_ptx(self.target, self.info, self.constants, self._symbol)
        else:
            text = self._trimmed_here()
        if text is None:
            raise NeedsWholeModuleError
        return text

    def entry_registers(self) -> dict[str, int] | None:
        """Enough for each function's `setmaxnreg`, or None if only its `text` can tell."""
        if not (isinstance(self.shipped, Bundle) and self.shipped.is_analysed()):
            return None
        found = self.shipped.entry_registers(self.target, self.info.name)
        return found and {symbol: count for symbol, count in found.items() if self._symbol in ("", symbol)}

    def _trimmed_here(self) -> str | None:
        """For PTX that no build has analysed."""
        text = self._whole._isolator.isolate(self._symbol) if self._symbol else self._unpacked()
        if text is None or not self.constants:
            return text
        from ptxwheel.ptx.dead_code import without_dead_code

        return without_dead_code(text)

    def spirv(self) -> bytes:
        return cast(Bundle, self.shipped).spirv(self.target, self.info.name)

    def slot(self, machine: Target, of_device: Mapping[str, object]) -> Slot:
        """Its place in the cache. `of_device` must hold all that decides the bytes, besides `text`."""
        content = {"ptx": self.info.digest, "constants": self.constants, **of_device}
        if self._symbol:
            content["kernel"] = self._symbol
        if (self._symbol or self.constants) and self.target.format == "ptx":
            content["edited_by"] = code_digest(ptx)
        return Slot(
            Settings.from_environment(),
            distribution=self.shipped.distribution,
            release=self.shipped.release,
            module=self.info.name,
            machine=machine.machine_name,
            key=make_key(**content),
        )

    def _unpacked(self) -> str:
        return self.shipped.ptx(self.target, self.info.name, self.constants)

    @functools.cached_property
    def _isolator(self) -> "Isolator":
        from ptxwheel.ptx.isolation import Isolator

        return Isolator(self._unpacked())


class Program(NamedTuple):
    """A module's code in the form that its kind of device loads."""

    image: bytes
    origin: str
    """Where it came from: "jit", "cache", or "driver" for PTX that the driver compiles itself."""
    made_by: str = ""
    identity: Hashable = None
    is_cubin: bool = True
    options: tuple[str, ...] = ()

    def on(self, device: "ComputeDevice") -> "LoadedCode":
        """Code is never unloaded, so calling `load_kernel` in a loop must not load copies."""
        key = self.identity, self.image, self.options, device.id, device.properties
        return _loaded.get(key) or _loaded.setdefault(key, device.load(self.image, self.options))


_loaded: "dict[Hashable, LoadedCode]" = {}
