"""The nvJitLink library, through cuda-bindings, which takes the one of its own major release."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ptxwheel.assemblers.base import Job, OfflineAssembler, UnusableError
from ptxwheel.assemblers.wheels import NVJITLINK, find_in_wheels
from ptxwheel.targets import Version


@functools.cache
def _library() -> tuple[Any, Version] | str:
    """Return the bindings and the library's release, or why there are none: the search for it is slow."""
    try:
        from cuda.bindings import __version__, nvjitlink

        # The bindings look for wheels only in site-packages, but take a library that is already loaded.
        if library := next(find_in_wheels(NVJITLINK[int(__version__.partition(".")[0])]), None):
            ctypes.CDLL(library.path)
        major, minor = nvjitlink.version()
    except Exception as error:  # the bindings' releases differ in what they raise
        first_line = (str(error) or type(error).__name__).splitlines()[0]
        return f"no nvJitLink of release 12.3 or later was found ({first_line[:100]})"
    return nvjitlink, (major, minor)


def _fetch(link: int, size: Callable[[int], int], copy: Callable[[int, bytearray], None]) -> bytes:
    buffer = bytearray(size(link))
    if buffer:
        copy(link, buffer)
    return bytes(buffer)


class NvJitLink(OfflineAssembler):
    name = "nvjitlink"
    links = True

    def how_to_install(self, major: int) -> str:
        if major == self.cuda()[0]:
            return f"Run `pip install --upgrade nvidia-nvjitlink{'-cu12' if major == 12 else ''}`."
        return f"Install ptxwheel's cu{major} extra, which brings the bindings for that release too."

    def cuda(self) -> Version:
        return self._loaded()[1]

    def assemble(self, job: Job, ptx: str) -> bytes:
        nvjitlink = self._loaded()[0]
        options = [f"-arch={job.machine.sm}", *(f"-Xptxas={option}" for option in job.options)]
        try:
            link = nvjitlink.create(len(options), options)
        except nvjitlink.nvJitLinkError as error:
            raise UnusableError(f"it does not take {' '.join(options)} ({error})") from None
        try:
            data = ptx.encode() + b"\0"
            nvjitlink.add_data(link, nvjitlink.InputType.PTX, data, len(data), "module.ptx")
            nvjitlink.complete(link)
            return _fetch(link, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        except nvjitlink.nvJitLinkError as error:
            log = _fetch(link, nvjitlink.get_error_log_size, nvjitlink.get_error_log)
            text = log.rstrip(b"\0 \n").decode(errors="replace")
            raise UnusableError(f"it failed with {error}: {text}") from None
        finally:
            nvjitlink.destroy(link)

    def _loaded(self) -> tuple[Any, Version]:
        library = _library()
        if isinstance(library, str):
            raise UnusableError(library, "Install ptxwheel's cu12 or cu13 extra, whichever suits the driver.")
        return library
