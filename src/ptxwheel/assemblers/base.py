"""The interface of an assembler, and the checks of its CUDA release."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ptxwheel import driver
from ptxwheel.targets import Target, Version, format_version, oldest_cuda

# CUDA 13 dropped every GPU before Turing, and renamed 10.1.
_OLDEST_IN_CUDA_13 = (7, 5)
_RENAMED_IN_CUDA_13 = (10, 1)


class Job(NamedTuple):
    """What to assemble for. It omits the PTX, which is only unpacked once an assembler accepts the job."""

    ptx_version: Version
    machine: Target
    """The exact device, with the suffix of the PTX's target."""
    device: int | None
    options: tuple[str, ...] = ()
    may_link: bool = True


class UnusableError(Exception):
    """One assembler cannot do a job, for a reason that may have a remedy. The loader tries the next."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason}. {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class Assembler(ABC):
    name: str
    """As `PTXWHEEL_ASSEMBLER` and cache entries spell it."""
    links = False
    """A linker compiles relocatable code, in which `setmaxnreg` is dropped."""
    makes_cubin = True

    @property
    def label(self) -> str:
        return self.name

    @abstractmethod
    def cuda(self) -> Version:
        """Return its CUDA release, or raise UnusableError if it is absent."""

    @abstractmethod
    def assemble(self, job: Job, ptx: str) -> bytes:
        """Return an image for the driver, or raise UnusableError."""

    def check(self, job: Job) -> None:
        """Raise UnusableError for whatever rules the job out beforehand."""
        if self.links and not job.may_link:
            raise UnusableError(f"linking would slow the code down (PTXWHEEL_ASSEMBLER={self.name} insists)")
        self._check_release(job)

    @abstractmethod
    def _check_release(self, job: Job) -> None: ...


class OfflineAssembler(Assembler):
    """One that comes from a CUDA toolkit or wheel, and needs no GPU."""

    @abstractmethod
    def how_to_install(self, major: int) -> str:
        """Say how to get the newest one of that major CUDA release."""

    def _check_release(self, job: Job) -> None:
        cuda = self.cuda()
        has = f"it is from CUDA {format_version(cuda)}"
        needed = oldest_cuda(job.ptx_version, job.machine)
        if cuda < needed:
            raise UnusableError(
                f"{has}, and PTX {format_version(job.ptx_version)} for {job.machine.sm} "
                f"needs {format_version(needed)}",
                self.how_to_install(max(needed[0], 12)),
            )
        capability = job.machine.capability
        if cuda[0] >= 13 and (capability < _OLDEST_IN_CUDA_13 or capability == _RENAMED_IN_CUDA_13):
            raise UnusableError(f"{has}, which lacks {job.machine.sm}", self.how_to_install(12))
        if job.device is not None and cuda[0] > (loads := driver.version())[0]:
            raise UnusableError(
                f"{has}, and a CUDA {format_version(loads)} driver would not load its cubin",
                self.how_to_install(loads[0]),
            )
