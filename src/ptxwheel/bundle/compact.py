"""Reads the compact bodies of format 2, which keep the numbers of registers and labels apart, as JSON."""

import json
from array import array
from itertools import accumulate

_MARKERS = "\1\2\3\4\5\6"


def decode(stored: str) -> str:
    text, _, kinds = stored.partition("\0")
    for marker, (distances, steps) in zip(_MARKERS, json.loads(kinds), strict=True):
        new = list(map(str, accumulate(array("i", steps))))[::-1]  # the array bounds a damaged number
        numbers: list[str] = []
        for distance in distances:
            numbers.append(numbers[-distance] if distance else new.pop())
        pieces = [""] * (2 * len(numbers) + 1)
        pieces[::2], pieces[1::2] = text.split(marker), numbers
        text = "".join(pieces)
    return text
