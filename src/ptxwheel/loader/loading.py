"""Loads one module from a bundle into the driver, trying the cache first and then each assembler."""

from __future__ import annotations

import copy
import functools
import logging
import os
import textwrap
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Self

from ptxwheel import driver, ptx
from ptxwheel.bundle import ModuleInfo
from ptxwheel.cache import Entry, Settings, Slot
from ptxwheel.cache.entry import code_digest, make_key
from ptxwheel.errors import ArgumentError, AssemblyError, DriverError
from ptxwheel.launch.module import Module
from ptxwheel.loader.module_text import ModuleText, PtxSource
from ptxwheel.loader.registers import needed_by, traders_in, why_it_would_hang
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.assemblers import Assembler, Job

log = logging.getLogger("ptxwheel")

ASSEMBLER_NAMES = ("culink", "nvjitlink", "ptxas", "driver")
_LINKERS = ("culink", "nvjitlink")


def forced_assembler() -> str | None:
    """The assembler that `PTXWHEEL_ASSEMBLER` names."""
    name = os.environ.get("PTXWHEEL_ASSEMBLER", "").strip().lower()
    if name and name not in ASSEMBLER_NAMES:
        raise ArgumentError(
            f"PTXWHEEL_ASSEMBLER={name} names no assembler. "
            f"Unset it, or choose from: {', '.join(ASSEMBLER_NAMES)}."
        )
    return name or None


def _machine(target: Target, arch: Target) -> Target:
    """Code is assembled for the exact device, with the features that the target's suffix opens."""
    return Target(arch.major, arch.minor, target.suffix)


def job_for(info: ModuleInfo, target: Target, arch: Target, device: int | None, forced: str | None) -> Job:
    from ptxwheel.assemblers import Job

    may_link = forced in _LINKERS or not info.whole_program
    return Job(info.ptx_version, _machine(target, arch), device, info.assembler_options, may_link)


class Load:
    """One attempt to load one module. With `device` None, the driver is never asked."""

    def __init__(
        self,
        bundle: PtxSource,
        target: Target,
        info: ModuleInfo,
        constants: Mapping[str, int],
        arch: Target,
        device: int | None,
    ) -> None:
        self._bundle, self._target, self._info = bundle, target, info
        self._constants = info.resolve(constants)
        self._identity = (bundle.package, bundle.kernel, info.name, info.digest, *constants.values())
        self._machine, self._device = _machine(target, arch), device
        info.check_assembler_options()
        self._forced = forced_assembler()
        self._slowed_by_linking = info.whole_program and self._forced in _LINKERS
        self._source = ModuleText(bundle, target, info, constants)
        self._symbol: str | None = None
        self._ptx = ""
        self._refused: list[Entry] = []
        self._failures: list[str] = []

    def run(self) -> Module:
        started = time.perf_counter()
        module, assembler = self._obtain()
        seconds = time.perf_counter() - started
        log.info(
            "loaded %s: origin %s, assembler %s, %.1f ms",
            *(self, module.origin, assembler, seconds * 1e3),
            extra={
                "kernel": self._bundle.kernel,
                "kernel_module": self._info.name,
                "origin": module.origin,
                "assembler": assembler,
                "seconds": seconds,
            },
        )
        if self._slowed_by_linking:
            log.warning("%s will be slow, since PTXWHEEL_ASSEMBLER=%s links it", self, self._forced)
        return module

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={value}" for name, value in self._constants.items())
        name = f"{self._info.name}({constants})" if constants else self._info.name
        name += f"/{self._symbol}" if self._symbol else ""
        return f"{self._bundle.kernel}/{name} for {self._machine.sm}"

    def is_cached(self) -> bool:
        return any(self._forced in (None, entry.assembler) for entry in self._slot.entries())

    def of_kernel(self, symbol: str | None) -> Self:
        """A new attempt, for one of the module's kernels alone, or with None for them all.

        Running it raises NeedsWholeModuleError if that kernel cannot be loaded alone.
        """
        load = copy.copy(self)
        load._symbol, load._ptx, load._refused, load._failures = symbol, "", [], []
        vars(load).pop("_slot", None)
        return load

    def _key_content(self) -> dict[str, object]:
        """All that decides the code, besides the shipped PTX and the constants."""
        options, linked = self._info.assembler_options, self._slowed_by_linking
        is_edited = self._symbol or self._source.has_constants
        edits = {"edited_by": code_digest(ptx)} if is_edited else {}
        return {"options": options, "machine": self._machine.sm, "linked": linked, **edits}

    @functools.cached_property
    def _slot(self) -> Slot:
        alone = {"kernel": self._symbol} if self._symbol else {}
        return Slot(
            Settings.from_environment(),
            distribution=self._bundle.distribution,
            release=self._bundle.release,
            module=self._info.name,
            machine=self._machine.sm,
            key=make_key(ptx=self._info.digest, constants=self._constants, **self._key_content(), **alone),
        )

    def _text(self) -> str:
        """The PTX as an assembler, or the CPU device, gets it."""
        if not self._ptx:
            self._ptx = self._source.of_kernel(self._symbol) if self._symbol else self._source.whole()
        return self._ptx

    def _obtain(self) -> tuple[Module, str]:
        if self._forced != "driver" and (hit := self._from_cache()):
            return hit
        from ptxwheel import assemblers  # a hit imports no compiler

        if self._forced != "driver":
            with self._slot.turn():
                makers = (each for each in assemblers.candidates(self._forced) if each.makes_cubin)
                if made := self._from_cache() or self._from_first(makers):
                    return made
        # The driver's own code cannot be cached, so other processes are not made to wait for it.
        if self._forced in (None, "driver") and (made := self._from_first(assemblers.candidates("driver"))):
            return made
        tried = f"PTXWHEEL_ASSEMBLER={self._forced} cannot" if self._forced else "No assembler can"
        reasons = "".join(f"\n- {textwrap.indent(failure, '  ').lstrip()}" for failure in self._failures)
        raise AssemblyError(f"{tried} load {self}:{reasons}\n`ptxwheel doctor` reports on the whole setup.")

    def _from_cache(self) -> tuple[Module, str] | None:
        for entry in self._slot.entries():
            if self._forced not in (None, entry.assembler) or entry in self._refused:
                continue
            if self._info.whole_program and self._would_hang(entry.cubin):
                log.info("the cached cubin of %s, from %s, has too few registers", self, entry.assembler)
                self._refused.append(entry)
                continue
            try:
                if self._device is None or entry.cuda[0] <= driver.version()[0]:
                    return self._handed_over(entry.cubin, "cache"), entry.assembler
            except DriverError as error:
                from ptxwheel.assemblers.in_driver import as_refusal

                if as_refusal(error) is error:
                    raise
            log.info("the driver cannot load the cached cubin of %s, from %s", self, entry.assembler)
            self._refused.append(entry)
        return None

    def _would_hang(self, cubin: bytes) -> bool:
        """Release 0.1.0 cached cubins unchecked. One as good as the build's needs no look at the PTX."""
        built = {function.symbol: function.registers for function in self._info.functions.values()}
        return bool(traders_in(cubin, built) and traders_in(cubin, needed_by(self._text())))

    def _from_first(self, candidates: Iterable[Assembler]) -> tuple[Module, str] | None:
        from ptxwheel.assemblers import UnusableError

        for assembler in candidates:
            try:
                return self._from_assembler(assembler), assembler.name
            except UnusableError as error:
                log.debug("%s cannot load %s: %s", assembler.label, self, error)
                self._failures.append(f"{assembler.label}: {error}")
        return None

    def _from_assembler(self, assembler: Assembler) -> Module:
        from ptxwheel.assemblers import UnusableError
        from ptxwheel.assemblers.in_driver import as_refusal

        job = job_for(self._info, self._target, self._machine, self._device, self._forced)
        assembler.check(job)
        image = assembler.assemble(job, self._text())
        try:
            module = self._handed_over(image, "jit" if assembler.makes_cubin else "driver")
            if self._info.whole_program and (reason := why_it_would_hang(module, self._text())):
                raise UnusableError(reason, "Try another release of it.")
        except DriverError as error:
            raise as_refusal(error) from None
        if assembler.makes_cubin:
            self._slot.store(Entry(image, assembler.name, assembler.cuda()))
        return module

    def _handed_over(self, image: bytes, origin: str) -> Module:
        module = Module(self._info, image, origin, self._device, identity=self._identity)
        if self._device is not None:
            module.load()
        return module
