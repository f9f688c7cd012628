"""The PTX that an assembler gets: a whole module or one of its kernels, without the code that cannot run."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from ptxwheel.bundle import ModuleInfo
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.ptx.isolation import Isolator


class PtxSource(Protocol):
    """A bundle, or a text that `load_ptx` was given."""

    kernel: str
    package: str
    distribution: str
    release: str

    def ptx(self, target: Target, name: str, constants: Mapping[str, object] | None = None) -> str: ...


class NeedsWholeModuleError(Exception):
    """A kernel cannot be loaded without the others of its module."""


class ModuleText:
    """Nothing is unpacked, and the parser is not imported, until a text is asked for."""

    def __init__(
        self, source: PtxSource, target: Target, info: ModuleInfo, constants: Mapping[str, object]
    ) -> None:
        self._unpack = functools.partial(source.ptx, target, info.name, constants)
        self.has_constants = any(constant.used for constant in info.constants.values())

    def whole(self) -> str:
        return self._trimmed(self._unpack())

    def of_kernel(self, symbol: str) -> str:
        if (text := self._isolator.isolate(symbol)) is None:
            raise NeedsWholeModuleError
        return self._trimmed(text)

    @functools.cached_property
    def _isolator(self) -> Isolator:
        from ptxwheel.ptx.isolation import Isolator

        return Isolator(self._unpack())

    def _trimmed(self, text: str) -> str:
        if not self.has_constants:
            return text
        from ptxwheel.ptx.dead_code import without_dead_code

        return without_dead_code(text)
