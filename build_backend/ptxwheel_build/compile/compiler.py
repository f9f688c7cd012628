"""What the build asks of a CUDA compiler. `nvrtc` and `nvcc` each provide it."""

import os
import re
import sys
from collections.abc import Iterable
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


def without_local_paths(ptx: str, folders: Iterable[Path]) -> str:
    """`assert` and line information name files by where they are on this machine, under one of `folders`."""
    prefixes = sorted((os.fsencode(f"{folder.as_posix()}/") for folder in folders), key=len, reverse=True)

    def shorten(path: bytes) -> bytes:
        posix = path.replace(os.sep.encode(), b"/")
        return next((posix.removeprefix(prefix) for prefix in prefixes if posix.startswith(prefix)), path)

    def as_array(match: re.Match[str]) -> str:
        text = bytes(map(int, match[2].split(", ")))
        short = shorten(text)
        return (
            f"{match[1]}[{len(short) + 1}] = {{{', '.join(map(str, short))}}}" if short != text else match[0]
        )

    def as_file(match: re.Match[str]) -> str:
        path = shorten(unescaped(match[2]))
        return match[1] + re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), path).decode() + '"'

    ptx = re.sub(r"(\.b8 \$str[\w$]*)\[\d+\] = \{([\d, ]+)\}", as_array, ptx)
    return re.sub(r'(\t\.file\s+\d+\s+")(.*)".*', as_file, ptx)


def unescaped(literal: str) -> bytes:
    """The bytes of a path that a compiler wrote between quotes."""
    raw = literal.encode(sys.getfilesystemencoding(), "surrogateescape")  # some bytes of a letter are escaped
    return raw.decode("unicode_escape", errors="replace").encode("latin-1", errors="replace")
