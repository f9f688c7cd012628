"""Reads text files in the encodings and line ends that editors use."""

import codecs
from pathlib import Path

from ptxwheel_build.errors import BuildError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, name: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BuildError(f"Cannot read {name}: {error.strerror}.") from None


def decode(data: bytes, name: str) -> str:
    """The text without its byte-order mark, with "\\n" ending each line."""
    try:
        text = data.decode(next((codec for mark, codec in _MARKS if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError:
        # Some legacy code page. In practice only comments hold such bytes, so which one does not matter.
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BuildError(f"{name}({line}): a NUL byte cannot be part of a text file. Save it as UTF-8.")
    return text
