"""What the build asks of a CUDA compiler. `nvrtc` and `nvcc` each provide it."""

import os
import sys
from pathlib import Path
from typing import NamedTuple, Protocol

from ptxwheel.targets import Target
from ptxwheel_build.compile.toolchain import Toolchain


class Request(NamedTuple):
    """One source file for one target. Relative paths start at the snapshot, which is the working folder."""

    source: str
    target: Target
    options: tuple[str, ...]
    include: tuple[str, ...]
    """The project's header folders."""
    libraries: tuple[Path, ...]
    """The header folders of the distributions in `headers`."""
    relocatable: bool
    """True if the result will be linked with other files."""


class Output(NamedTuple):
    ptx: str
    log: str
    int64_type: str = "long"


class Rejected(Exception):
    """The compiler refused the source. The message is its log."""


class Compiler(Protocol):
    name: str
    """As kernel.toml spells it."""
    toolchain: Toolchain
    identity: str
    """Differs between any two compilers that could turn one preprocessed text into different PTX."""
    reads_system_headers: bool

    def capabilities(self) -> list[Target]:
        """The plain targets that it can compile for."""

    def preprocess(self, request: Request) -> str:
        """The text that the compiler would parse, with its line markers."""

    def compile(self, request: Request, appendix: str) -> Output:
        """Compile the source as if it ended with the C++ text `appendix`."""


def read_output(path: Path) -> str:
    """A file that a compiler wrote, with LF line ends on every system."""
    return path.read_text(sys.getfilesystemencoding(), "surrogateescape")


def written_bytes(text: str) -> bytes:
    """What the compiler wrote for a part of `read_output`'s text."""
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


def unescaped(literal: str) -> bytes:
    """The bytes of a path that a compiler wrote between quotes. Some bytes of a letter may be escaped."""
    return written_bytes(literal).decode("unicode_escape", "replace").encode("latin-1", "replace")


def marked_path(literal: str) -> str:
    """The path in a line marker."""
    return os.path.normpath(unescaped(literal).decode(sys.getfilesystemencoding(), "surrogateescape"))
