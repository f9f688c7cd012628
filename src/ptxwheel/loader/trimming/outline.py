"""Finds the functions and variables of a PTX module, without reading the functions' instructions."""

import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

NAME = r"[A-Za-z_$%][\w$]*"

_NEXT = re.compile(
    r"\s+|//[^\n]*|/\*(?s:.*?)\*/"
    r"|\.(?:version|target|address_size|file)\b[^\n]*|\.section\s[^{}]*\{[^{}]*\}"
    r"|(?P<head>\.[^;{=/]*+(?:(?://[^\n]*+|/)[^;{=/]*+)*+)(?:;|=[^;/]*;|(?P<body>\{))"
)
_FUNCTION = re.compile(rf"\.(entry|func)\b\s*(?:\([^()]*\)\s*)?({NAME})")
_VARIABLE = re.compile(rf"\.(global|const|shared)\b[^\[,]*?\s({NAME})\s*(?:\[\s*\d*\s*\]\s*)*$")
_BRACE = re.compile(r'[{}]|//[^\n]*|/\*(?s:.*?)\*/|"[^"\n]*"')  # or what may hide one

Edit = tuple[int, int, str]
"""The start and end of some text, and what takes its place."""


class UnfamiliarPtxError(Exception):
    """The text has a form that trimming does not understand, and must be left alone."""


class Item(NamedTuple):
    """A function, a function's declaration or a variable, at `text[start:end]`."""

    kind: str  # entry, func, global, const or shared
    name: str
    start: int
    body: int  # just after a function's opening brace; else the same as `end`
    end: int


def outline(text: str) -> list[Item]:
    try:
        return _outline(text, _EndGuesser(text).end_of_body)
    except UnfamiliarPtxError:
        return _outline(text, functools.partial(_matching_brace, text))


def _outline(text: str, end_of_body: Callable[[int], int]) -> list[Item]:
    items, position = [], 0
    while position < len(text):
        match = _NEXT.match(text, position)
        if match is None:
            raise UnfamiliarPtxError
        position = end_of_body(match.end()) if match["body"] else match.end()
        if (head := match["head"]) and not head.startswith(".pragma"):
            declared = _FUNCTION.search(head) or _VARIABLE.search(head)
            if declared is None:
                raise UnfamiliarPtxError
            items.append(Item(declared[1], declared[2], match.start(), match.end(), position))
    return items


class _EndGuesser:
    """Takes the last brace that starts a line before the next function, which is how compilers write PTX.

    That is many times quicker than matching braces. A wrong guess is always noticed. If it is too early, the
    function's own brace is left over. If it is too late, the end of an initialiser or a comment is.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._next = dict.fromkeys((".entry", ".func", ".section"), 0)

    def end_of_body(self, start: int) -> int:
        for word, position in self._next.items():
            if position < start:
                found = self._text.find(word, start)
                self._next[word] = len(self._text) if found < 0 else found
        if (brace := self._text.rfind("\n}", start, min(self._next.values()))) < 0:
            raise UnfamiliarPtxError
        return brace + 2


def _matching_brace(text: str, start: int) -> int:
    depth = 1
    for match in _BRACE.finditer(text, start):
        depth += (match[0] == "{") - (match[0] == "}")
        if not depth:
            return match.end()
    raise UnfamiliarPtxError


def replaced(text: str, edits: Iterable[Edit], lines_matter_until: int = sys.maxsize) -> str:
    """Apply edits that are in order, and keep each remaining line's number."""
    pieces, position = [], 0
    for start, end, new in edits:
        lines = text.count("\n", start, end) if start < lines_matter_until else 0
        pieces += [text[position:start], new, "\n" * lines]
        position = end
    return "".join([*pieces, text[position:]])
