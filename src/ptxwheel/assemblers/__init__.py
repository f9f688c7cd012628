"""The assemblers, which turn PTX into something that the driver can load, and their order."""

from collections.abc import Iterator

from ptxwheel.assemblers.base import Assembler, Job, UnusableError
from ptxwheel.assemblers.in_driver import CuLink, DriverJit

__all__ = ["Assembler", "Job", "UnusableError", "candidates"]


def candidates(forced: str | None = None) -> Iterator[Assembler]:
    """Yield every assembler, or those of one name, best first. Each is imported only when reached."""
    if forced in (None, "culink"):
        yield CuLink()
    if forced in (None, "nvjitlink"):
        from ptxwheel.assemblers.nvjitlink import NvJitLink

        yield NvJitLink()
    if forced in (None, "ptxas"):
        from ptxwheel.assemblers.ptxas import find_ptxas

        yield from find_ptxas()
    if forced in (None, "driver"):
        yield DriverJit()
