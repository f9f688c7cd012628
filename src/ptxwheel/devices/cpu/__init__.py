"""The CPU device: `ptxwheel.cpu` emulates the GPU, and this gives it loading, a cache key and arrays."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self, cast

from ptxwheel import cpu, environment, ptx
from ptxwheel.bundle import Bundle
from ptxwheel.cache import Entry, Settings, Slot
from ptxwheel.cache.keys import code_digest
from ptxwheel.cpu import decoder
from ptxwheel.cpu.sources import Source
from ptxwheel.devices.cpu.scope import HostScope
from ptxwheel.devices.host_arrays import numpy_type
from ptxwheel.devices.programs import ModuleSource, Program
from ptxwheel.errors import ArgumentError, AssemblyError, UnsupportedError
from ptxwheel.hardware import CPU, DeviceId
from ptxwheel.targets import Target

_MADE_BY = "cpu"


class EmulatedDevice(cpu.CpuDevice):
    place: DeviceId = CPU
    takes_host_arrays = True
    has_clock = False
    compiles_in_parallel = False  # the decoder holds the GIL
    scope = staticmethod(HostScope)

    def __str__(self) -> str:
        return self.properties.name

    @property
    def arch(self) -> Target:
        return self.properties.arch

    def arguments(self) -> dict[str, object]:
        return {"arch": str(self.arch), "device": CPU}

    def at(self, place: DeviceId | None = None) -> Self:
        if place not in (None, CPU):
            raise ArgumentError(f"This was not loaded for device {place!r}: use `kernel.on(device)`.")
        return self

    def is_cached(self, source: ModuleSource) -> bool:
        return any(self._slot(source).entries())

    def program(self, source: ModuleSource) -> Program:
        from ptxwheel.cpu.modules import LoadedModule, RefusalError

        slot = self._slot(source)
        entry = next(slot.entries(), None)
        try:
            image, origin = (entry.cubin, "cache") if entry else (decoder.decode(source.text()), "jit")
            program = Program(image, origin, _MADE_BY, source.identity, is_cubin=False)
            loaded = cast(LoadedModule, program.on(self))
        except RefusalError as error:
            from ptxwheel.cpu.reports import refusal

            symbol = functions[0].symbol if len(functions := source.functions()) == 1 else ""
            message = refusal(error.problem, _as_written(source, decoder.Image(image)), symbol)
            raise UnsupportedError(message if symbol else f"{self._failure(source)} {message}") from None
        except (AssemblyError, UnsupportedError) as error:
            raise type(error)(f"{self._failure(source)} {error}") from None
        loaded.source = _as_written(source, loaded.source.image)
        if entry is None:
            slot.store(Entry(image, _MADE_BY, (0, 0)))
        return program

    def _failure(self, source: ModuleSource) -> str:
        return f"Cannot load {source} for {self.arch.sm}."

    def _slot(self, source: ModuleSource) -> Slot:
        """An image is private to the decoder that made it, so it has no format version to keep."""
        machine = Target(*self.arch.capability, source.target.suffix)
        return source.slot(machine, {"decoder": code_digest(decoder), "parser": code_digest(ptx)})

    def default_stream(self) -> int:
        return 0

    def array(self, data: bytes, shape: Sequence[int], dtype: str) -> Any:
        element = numpy_type(dtype)
        return sys.modules["numpy"].frombuffer(data, element).reshape(shape).copy()

    def cost(self, enqueue: Callable[[int], None]) -> float:
        with cpu.counting() as counts:
            enqueue(0)
        return counts.instructions + counts.bank_conflicts

    def driver_version(self) -> None:
        return None

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Compiles the core, into a temporary cache if the user's cannot be written."""
        from ptxwheel.cache import health
        from ptxwheel.cpu.library import core

        root = Settings.from_environment().root
        with tempfile.TemporaryDirectory(prefix="ptxwheel-core-") as spare:
            is_unusable = root is None or health.write_fault(root)
            with environment.CACHE_DIR.set_to(spare) if is_unusable else nullcontext():
                if sys.stderr.isatty():
                    print("Loading the CPU device. Its first use compiles it.", file=sys.stderr)
                core()
                yield


def _as_written(source: ModuleSource, image: decoder.Image) -> Source:
    """An image is cached under its PTX alone, which a moved line or a renamed parameter does not change."""
    if not isinstance(bundle := source.shipped, Bundle):
        return Source(image, source.info.functions)
    return Source(image, source.info.functions, lambda: bundle.source_lines(source.target, source.info))
