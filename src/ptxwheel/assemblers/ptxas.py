"""The `ptxas` program, from NVIDIA's wheels, Triton or a toolkit. It assembles whole programs."""

import functools
import os
import re
import struct
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from ptxwheel import environment
from ptxwheel.assemblers.base import Job, OfflineAssembler, UnusableError
from ptxwheel.assemblers.wheels import NVIDIA_PTXAS, PROGRAM_SUFFIX, find_in_wheels
from ptxwheel.logs import log
from ptxwheel.targets import Version

_IN_TRITON = [f"triton/backends/nvidia/bin/{name}{PROGRAM_SUFFIX}" for name in ("ptxas", "ptxas-blackwell")]
_VERSION_WAIT_SECONDS = 60


def _likely_paths() -> Iterator[str]:
    yield from (file.path for file in find_in_wheels(*NVIDIA_PTXAS, *_IN_TRITON))
    toolkits = [variable.text() for variable in environment.TOOLKITS]
    folders = [*(os.path.join(each, "bin") for each in toolkits), *os.get_exec_path(), "/usr/local/cuda/bin"]
    for folder in filter(os.path.isabs, folders):
        yield os.path.normpath(os.path.join(folder, f"ptxas{PROGRAM_SUFFIX}"))


def find_ptxas() -> Iterator["Ptxas"]:
    """Yield each `ptxas` once, best first. If there is none, yield a stand-in that says how to get one."""
    if named := environment.PTXAS.read():
        yield from (Ptxas(os.path.abspath(path)) for path in named)
        return
    seen = set()
    for path in filter(os.path.isfile, _likely_paths()):
        if (real := os.path.realpath(path)) not in seen:
            seen.add(real)
            yield Ptxas(path)
    if not seen:
        yield Ptxas(None)


@functools.cache
def _release_of(path: str) -> Version:
    command = [path, "--version"]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_WAIT_SECONDS
    )
    if not (match := re.search(rb"release (\d+)\.(\d+)", result.stdout)):
        raise subprocess.SubprocessError("`--version` names no CUDA release")
    return int(match[1]), int(match[2])


class _Scratch(NamedTuple):
    """`ptxas` works in the folder and is given only the names, as on Windows it cannot open every path."""

    folder: str
    source: str
    output: str
    inherited: Sequence[int] = ()


@contextmanager
def _scratch_files() -> Iterator[_Scratch]:
    with ExitStack() as stack:
        descriptors = []
        # In memory where possible, so that a full or read-only disk does not stop a load.
        if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
            with suppress(OSError):
                for name in ("ptx", "cubin"):
                    descriptors.append(os.memfd_create(name))
                    stack.callback(os.close, descriptors[-1])
        # In a process with closed standard streams, ours could take their numbers.
        if len(descriptors) == 2 and min(descriptors) > 2:
            source, output = (f"/proc/self/fd/{descriptor}" for descriptor in descriptors)
            yield _Scratch("/", source, output, descriptors)
        else:
            import tempfile

            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ptxwheel-"))
            yield _Scratch(folder, "module.ptx", "module.cubin")


def _is_whole_elf(image: bytes) -> bool:
    """Whether both header tables, which come last in a cubin, are there."""
    if len(image) < 64 or not image.startswith(b"\x7fELF"):
        return False
    segments_at, sections_at, segment_size, segments, section_size, sections = struct.unpack_from(
        "<QQ6xHHHH", image, 32
    )
    ends = segments_at + segment_size * segments, sections_at + section_size * sections
    return bool(max(ends) <= len(image))


class Ptxas(OfflineAssembler):
    name = "ptxas"

    def __init__(self, path: str | None) -> None:
        self.path = path

    @property
    def label(self) -> str:
        return f"ptxas at {self.path}" if self.path else "ptxas"

    def how_to_install(self, major: int) -> str:
        if environment.PTXAS.read():
            return "Correct or unset PTXWHEEL_PTXAS."
        return f"Run `pip install --upgrade nvidia-cuda-nvcc{'-cu12' if major <= 12 else ''}`."

    def cuda(self) -> Version:
        if self.path is None:
            raise UnusableError("none was found in a wheel, Triton or a toolkit", self.how_to_install(12))
        try:
            return _release_of(self.path)
        except (OSError, subprocess.SubprocessError) as error:
            raise UnusableError(f"it does not run ({error})", self.how_to_install(12)) from None

    def assemble(self, job: Job, ptx: str) -> bytes:
        try:
            cubin, messages = self._run(job, ptx)
        except OSError as error:
            raise UnusableError(f"it could not be run ({error})") from None
        if not _is_whole_elf(cubin):
            raise UnusableError("it wrote no whole cubin", "Check that the temporary folder has room.")
        for line in messages.splitlines():
            if "Performance Loss" in line:
                log.warning("%s: %s", self.label, line)
        return cubin

    def _run(self, job: Job, ptx: str) -> tuple[bytes, str]:
        with _scratch_files() as (folder, source, output, inherited):
            with open(os.path.join(folder, source), "wb") as file:
                file.write(ptx.encode())
            result = subprocess.run(
                [str(self.path), f"-arch={job.machine.sm}", *job.options, source, "-o", output],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=folder,
                pass_fds=inherited,
            )
            messages = result.stdout.decode(errors="replace").replace(source, "module.ptx")
            messages = messages.replace("\r\n", "\n").strip()
            if result.returncode:
                raise UnusableError(f"it failed with status {result.returncode}: {messages}")
            with open(os.path.join(folder, output), "rb") as file:
                return file.read(), messages
