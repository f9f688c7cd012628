"""Loads one module onto the CPU device, from the cache or else through the device's decoder."""

from collections.abc import Mapping

from ptxwheel import ptx
from ptxwheel.bundle import ModuleInfo
from ptxwheel.cache import Entry
from ptxwheel.cache.entry import code_digest
from ptxwheel.devices import CPU, ComputeDevice
from ptxwheel.errors import AssemblyError, UnsupportedError
from ptxwheel.launch.module import Module
from ptxwheel.loader.loading import Load
from ptxwheel.loader.module_text import PtxSource
from ptxwheel.targets import Target

_DECODER = "cpu"


class CpuLoad(Load):
    def __init__(
        self,
        bundle: PtxSource,
        target: Target,
        info: ModuleInfo,
        constants: Mapping[str, int],
        device: ComputeDevice,
    ) -> None:
        super().__init__(bundle, target, info, constants, device.properties.arch, None)
        self._cpu = device
        self._forced, self._slowed_by_linking = None, False  # no assembler takes part

    def _key_content(self) -> dict[str, object]:
        """An image is private to the decoder that made it, so it has no format version to keep."""
        from ptxwheel.cpu import decoder

        return {"decoder": code_digest(decoder), "parser": code_digest(ptx)}

    def _obtain(self) -> tuple[Module, str]:
        from ptxwheel.cpu import decoder

        entry = next(self._slot.entries(), None)
        try:
            image = decoder.decode(self._text()) if entry is None else entry[0]
            origin = "jit" if entry is None else "cache"
            module = Module(self._info, image, origin, CPU, self._cpu, identity=self._identity)
            module.load()
        except (AssemblyError, UnsupportedError) as error:
            raise type(error)(f"Cannot load {self}. {error}") from None
        if entry is None:
            self._slot.store(Entry(image, _DECODER, (0, 0)))
        return module, _DECODER
