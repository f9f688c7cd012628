"""Makes the program of one module for a GPU, trying the cache first and then each assembler."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from ptxwheel import driver, environment
from ptxwheel.bundle import ModuleInfo
from ptxwheel.cache import Entry
from ptxwheel.devices.cuda.registers import UnreadableCubinError, traders_in, why_it_would_hang
from ptxwheel.devices.programs import ModuleSource, Program
from ptxwheel.errors import AssemblyError, DriverError
from ptxwheel.logs import log
from ptxwheel.targets import Target

if TYPE_CHECKING:
    from ptxwheel.assemblers import Assembler, Job
    from ptxwheel.devices.cuda import CudaDevice


_LINKERS = ("culink", "nvjitlink")


def _machine(target: Target, arch: Target) -> Target:
    """Code is assembled for the exact device, with the features that the target's suffix opens."""
    return Target(arch.major, arch.minor, target.suffix)


def job_for(info: ModuleInfo, target: Target, arch: Target, device: int | None, forced: str | None) -> Job:
    from ptxwheel.assemblers import Job

    may_link = forced in _LINKERS or not info.whole_program
    return Job(info.ptx_version, _machine(target, arch), device, info.assembler_options, may_link)


class Load:
    """One attempt to load one module. For an absent GPU, the driver is never asked."""

    def __init__(self, source: ModuleSource, device: CudaDevice) -> None:
        source.info.check_assembler_options()
        self._source, self._info, self._device = source, source.info, device
        self._machine = _machine(source.target, device.arch)
        self._forced = environment.ASSEMBLER.read()
        self._slowed_by_linking = self._info.whole_program and self._forced in _LINKERS
        options, linked = self._info.assembler_options, self._slowed_by_linking
        self._slot = source.slot(
            self._machine, {"options": options, "machine": self._machine.sm, "linked": linked}
        )
        self._text = functools.cache(source.text)
        self._refused: list[Entry] = []
        self._failures: list[str] = []

    def __str__(self) -> str:
        return f"{self._source} for {self._machine.sm}"

    def is_cached(self) -> bool:
        return any(self._forced in (None, entry.assembler) for entry in self._slot.entries())

    def run(self) -> Program:
        program = self._obtain()
        if self._slowed_by_linking:
            log.warning("%s will be slow, since PTXWHEEL_ASSEMBLER=%s links it", self, self._forced)
        return program

    def _obtain(self) -> Program:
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
        import textwrap

        tried = f"PTXWHEEL_ASSEMBLER={self._forced} cannot" if self._forced else "No assembler can"
        reasons = "".join(f"\n- {textwrap.indent(failure, '  ').lstrip()}" for failure in self._failures)
        raise AssemblyError(f"{tried} load {self}:{reasons}\n`ptxwheel doctor` reports on the whole setup.")

    def _from_cache(self) -> Program | None:
        for entry in self._slot.entries():
            if self._forced not in (None, entry.assembler) or entry in self._refused:
                continue
            if self._info.whole_program and self._would_hang(entry.cubin):
                log.info("the cached cubin of %s, from %s, has too few registers", self, entry.assembler)
                self._refused.append(entry)
                continue
            try:
                if self._device.place is None or entry.cuda[0] <= driver.version()[0]:
                    return self._handed_over(entry.cubin, "cache", entry.assembler)
            except DriverError as error:
                from ptxwheel.assemblers.in_driver import as_refusal

                if as_refusal(error) is error:
                    raise
            log.info("the driver cannot load the cached cubin of %s, from %s", self, entry.assembler)
            self._refused.append(entry)
        return None

    def _would_hang(self, cubin: bytes) -> bool:
        """An entry may have been cached unchecked. One as good as the build's needs no look at the PTX."""
        built = {each.symbol: each.registers or 0 for each in self._source.functions()}
        with suppress(UnreadableCubinError):
            if not traders_in(cubin, built):
                return False
        return why_it_would_hang(cubin, self._info, self._text()) is not None

    def _from_first(self, candidates: Iterable[Assembler]) -> Program | None:
        from ptxwheel.assemblers import UnusableError

        for assembler in candidates:
            try:
                return self._from_assembler(assembler)
            except UnusableError as error:
                log.debug("%s cannot load %s: %s", assembler.label, self, error)
                self._failures.append(f"{assembler.label}: {error}")
        return None

    def _from_assembler(self, assembler: Assembler) -> Program:
        from ptxwheel.assemblers import UnusableError
        from ptxwheel.assemblers.in_driver import as_refusal

        job = job_for(self._info, self._source.target, self._machine, self._device.place, self._forced)
        assembler.check(job)
        image = assembler.assemble(job, self._text())
        try:
            program = self._handed_over(image, "jit" if assembler.makes_cubin else "driver", assembler.name)
            if self._info.whole_program and (reason := self._why_it_would_hang(program)):
                raise UnusableError(reason, "Try another release of it.")
        except DriverError as error:
            raise as_refusal(error) from None
        if assembler.makes_cubin:
            self._slot.store(Entry(image, assembler.name, assembler.cuda()))
        return program

    def _why_it_would_hang(self, program: Program) -> str | None:
        if program.is_cubin and (enough := self._source.entry_registers()):
            with suppress(UnreadableCubinError):
                if not traders_in(program.image, enough):
                    return None
        code = program.image if program.is_cubin else cast(driver.LoadedModule, program.on(self._device))
        return why_it_would_hang(code, self._info, self._text())

    def _handed_over(self, image: bytes, origin: str, assembler: str) -> Program:
        is_cubin = origin != "driver"
        options = () if is_cubin else self._info.assembler_options
        program = Program(image, origin, assembler, self._source.identity, is_cubin, options)
        if self._device.place is not None:
            program.on(self._device)
        return program
