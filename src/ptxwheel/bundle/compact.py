"""Stores PTX with the numbers of its registers and labels apart from the text.

A compiler numbers registers consecutively, so no two passes of an unrolled loop have the same text. But the
distance from each use of a register to the use before it does repeat, and so does the step from each new
number to the next. A module that is stored as those compresses to about a third of the size.
"""

import json
import re
from array import array
from itertools import accumulate, pairwise

# In the text, each number is replaced by the marker of its kind.
_MARKERS = {"%p": "\1", "%rs": "\2", "%rd": "\3", "%f": "\4", "%r": "\5", "$L__BB0_": "\6"}
_SEPARATOR = "\0"
_NUMBERED = "(" + "|".join(map(re.escape, _MARKERS)) + r")([1-9][0-9]{0,8})(?![0-9])"


def can_encode(body: str) -> bool:
    """False only where a string or a comment holds one of the control characters that are used here."""
    return not any(character in body for character in (_SEPARATOR, *_MARKERS.values()))


def encode(body: str) -> str:
    uses: dict[str, list[str]] = {prefix: [] for prefix in _MARKERS}

    def take(match: re.Match[str]) -> str:
        uses[match[1]].append(match[2])
        return match[1] + _MARKERS[match[1]]

    text = re.sub(_NUMBERED, take, body)
    return (
        text + _SEPARATOR + json.dumps(list(map(_distances_and_steps, uses.values())), separators=(",", ":"))
    )


def decode(stored: str) -> str:
    text, _, kinds = stored.partition(_SEPARATOR)
    for marker, (distances, steps) in zip(_MARKERS.values(), json.loads(kinds), strict=True):
        new = list(map(str, accumulate(array("i", steps))))[::-1]  # the array bounds a damaged number
        numbers: list[str] = []
        for distance in distances:
            numbers.append(numbers[-distance] if distance else new.pop())
        pieces = [""] * (2 * len(numbers) + 1)
        pieces[::2], pieces[1::2] = text.split(marker), numbers
        text = "".join(pieces)
    return text


def _distances_and_steps(numbers: list[str]) -> tuple[list[int], list[int]]:
    """A number's first use has the distance 0, and takes the next step."""
    latest: dict[str, int] = {}
    distances = []
    for place, number in enumerate(numbers):
        distances.append(place - latest.get(number, place))
        latest[number] = place
    return distances, [after - before for before, after in pairwise([0, *map(int, latest)])]
