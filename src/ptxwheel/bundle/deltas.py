"""Stores PTX with its register and label numbers apart from the text, as differences.

A compiler numbers registers consecutively, so no two passes of an unrolled loop have the same text. Their
differences do repeat, and a module that is stored this way compresses to half the size.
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
    return not any(character in body for character in (_SEPARATOR, *_MARKERS.values()))


def encode(body: str) -> str:
    numbers = {prefix: [0] for prefix in _MARKERS}

    def take(match: re.Match[str]) -> str:
        numbers[match[1]].append(int(match[2]))
        return match[1] + _MARKERS[match[1]]

    text = re.sub(_NUMBERED, take, body)
    differences = [[after - before for before, after in pairwise(each)] for each in numbers.values()]
    return text + _SEPARATOR + json.dumps(differences, separators=(",", ":"))


def decode(stored: str) -> str:
    text, _, differences = stored.partition(_SEPARATOR)
    for marker, steps in zip(_MARKERS.values(), json.loads(differences), strict=True):
        pieces = [""] * (2 * len(steps) + 1)
        pieces[::2] = text.split(marker)
        pieces[1::2] = map(str, accumulate(array("i", steps)))  # the array bounds a damaged number
        text = "".join(pieces)
    return text
