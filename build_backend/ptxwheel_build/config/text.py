"""Reads text files in the encodings and line ends that editors use."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ptxwheel_build.errors import BuildError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

UNKNOWN_LETTER = "\ufdd0"
"""Stands for each letter outside ASCII where the encoding is a guess. Unicode keeps it for internal use."""

_UNICODE = ["ascii", "utf_8", "utf_16", "utf_32"]
# Latin-1 takes any bytes, so a file whose comments are in yet another code page builds too.
_CODE_PAGES = ["cp1252", "cp932", "gb18030", "latin_1"]


def read_bytes(path: Path, name: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BuildError(f"Cannot read {name}: {error.strerror}.") from None


def decode(data: bytes, name: str) -> str:
    """The text without its byte-order mark, with "\\n" ending each line."""
    # hatchling imports this package wherever ptxwheel is installed, with the `build` extra or without.
    try:
        from charset_normalizer import from_bytes
    except ImportError:
        raise BuildError('charset-normalizer is not installed. Builds need "ptxwheel[build]".') from None

    readings = from_bytes(
        data, cp_isolation=_UNICODE + _CODE_PAGES, threshold=math.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=_unlikeliness)
    text = _lines(reading)
    if reading.encoding not in _UNICODE:
        text = re.sub(r"[^\0-\x7f]", UNKNOWN_LETTER, text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BuildError(f"{name}({line}): a NUL byte cannot be part of a text file. Save it as UTF-8.")
    return text


def not_unicode(names: list[str]) -> BuildError:
    return BuildError(
        f"Text outside comments has a letter that is not ASCII, and {' or '.join(names)} is not in UTF-8, so "
        "the build cannot tell which letter it is. Save the file as UTF-8."
    )


def _lines(reading: "CharsetMatch") -> str:
    return str(reading).replace("\r\n", "\n").replace("\r", "\n")


def _unlikeliness(reading: "CharsetMatch") -> tuple[bool, int]:
    """The library ranks readings as prose, and takes UTF-8's "°C" in a short source for Chinese.

    A line that ends in a backslash in only some readings ends in half of a two-byte character.
    """
    return reading.encoding not in _UNICODE, _lines(reading).count("\\\n")
