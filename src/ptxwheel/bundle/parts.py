"""How format 3 stores PTX: in parts, each a list of lines with the numbers of its registers apart.

A compiler numbers registers consecutively, so no two passes of an unrolled loop have the same text. Without
those numbers, megabytes of PTX have about a thousand distinct lines, which the parts of a block share. Of the
numbers, the distance from each use to the use before it repeats, and so does the step between new ones.
"""

import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from ptxwheel.ptx.cuts import Cuts

# UTF-8 has no byte from 0xF5 on, so those can mark what was taken out.
_PREFIXES = {
    0xF5: b"%p", 0xF6: b"%rs", 0xF7: b"%rd", 0xF8: b"%r", 0xF9: b"%fd", 0xFA: b"%f",
    0xFB: b"$L__BB", 0xFC: b"$L__BB\xfb_",
}  # fmt: skip
_NAME, SEAM, _SEPARATOR = b"\xfd", b"\xfe", b"\xff"
_NUMBER = rb"(0|[1-9][0-9]{0,4})(?![0-9])"
_OTHER_BYTES = bytes(set(range(256)) - {*_PREFIXES, *b"\n"})
_LARGEST_INTEGER = 0x10FFFF
_SHORTEST_NAME = 12  # a shorter one could be a word of any line


class Part(NamedTuple):
    """A function, or what lies between two."""

    text: bytes
    """With SEAM between the pieces that its cuts keep or remove."""
    name: str = ""
    """Its function's."""
    cuts_json: str = "[]"

    @property
    def cuts(self) -> Cuts:
        return Cuts(*json.loads(self.cuts_json))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.text, zlib.crc32(self.cuts_json.encode()))

    def original(self) -> str:
        return self.cuts.original(self._pieces())

    def live(self, values: Mapping[str, int]) -> str:
        return self.cuts.apply(self._pieces(), values)

    def _pieces(self) -> list[str]:
        return list(map(bytes.decode, self.text.split(SEAM)))


def encode(parts: Iterable[Part]) -> list[bytes]:
    """The lines that the parts share, and then each part."""
    places: dict[bytes, int] = {}
    stored = []
    for part in parts:
        # A template's instances then have the same lines. The names of its variables hold its own.
        name = part.name.removeprefix("_Z").encode() if len(part.name) >= _SHORTEST_NAME else b""
        text = part.text.replace(name, _NAME) if name else part.text
        streams: list[Iterable[int]] = []
        for marker, prefix in _PREFIXES.items():
            between = re.split(re.escape(prefix) + _NUMBER, text)
            text = (prefix + bytes([marker])).join(between[::2])
            streams += _distances_and_steps(between[1::2])
        lines = [places.setdefault(line, len(places)) for line in text.split(b"\n")]
        stored.append(_SEPARATOR.join([name, part.cuts_json.encode(), *map(_packed, (lines, *streams))]))
    return [b"\n".join(places) + _SEPARATOR, *stored]


class Decoder:
    """Reads parts of one unpacked block."""

    def __init__(self, block: bytes) -> None:
        self._block = block
        lines = block[: block.index(_SEPARATOR)]
        self._markers = lines.translate(None, _OTHER_BYTES).split(b"\n")
        lines = lines.replace(b"%", b"%%")
        for marker in _PREFIXES:
            lines = lines.replace(bytes([marker]), b"%b")
        self._formats = lines.split(b"\n")

    def part(self, start: int, size: int) -> Part:
        name, cuts, packed_lines, *streams = self._block[start : start + size].split(_SEPARATOR)
        lines = list(_unpacked(packed_lines))
        numbers = dict(zip(_PREFIXES, map(_numbers, streams[::2], streams[1::2]), strict=True))
        markers = b"".join(map(self._markers.__getitem__, lines))
        text = b"\n".join(map(self._formats.__getitem__, lines))
        text %= tuple(map(next, map(numbers.__getitem__, markers)))
        return Part(text.replace(_NAME, name), cuts_json=cuts.decode())


def _distances_and_steps(numbers: list[bytes]) -> tuple[list[int], list[int]]:
    """A new number has the distance 0, and takes the next step. The step's sign is in its lowest bit."""
    latest: dict[bytes, int] = {}
    distances, steps, newest = [], [], 0
    for place, number in enumerate(numbers):
        if 0 < (distance := place - latest.get(number, place)) <= _LARGEST_INTEGER:
            distances.append(distance)
        else:
            step = int(number) - newest
            newest += step
            distances.append(0)
            steps.append(2 * step if step >= 0 else ~(2 * step))
        latest[number] = place
    return distances, steps


def _numbers(distances: bytes, steps: bytes) -> Iterator[bytes]:
    new = tuple(accumulate([~(step >> 1) if step & 1 else step >> 1 for step in _unpacked(steps)]))
    take = (b"%d " * len(new) % new[::-1]).split().pop
    numbers: list[bytes] = []
    for distance in _unpacked(distances):
        numbers.append(numbers[-distance] if distance else take())
    return iter(numbers)


def _packed(integers: Iterable[int]) -> bytes:
    """UTF-8 is the one code of variable length that Python reads quickly."""
    return "".join(map(chr, integers)).encode(errors="surrogatepass")


def _unpacked(data: bytes) -> Iterator[int]:
    return map(ord, data.decode(errors="surrogatepass"))
