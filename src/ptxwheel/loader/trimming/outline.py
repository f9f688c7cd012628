"""Finds the functions and variables of a PTX module, without reading the functions' instructions."""

import re
from collections.abc import Iterable
from typing import NamedTuple

NAME = r"[A-Za-z_$%][\w$]*"

_NEXT = re.compile(
    r"\s+|//[^\n]*|/\*.*?\*/|\.(?:version|target|address_size|file)\b[^\n]*|\.section\s[^{}]*\{[^{}]*\}"
    r"|(?P<head>\.[^;{=/]*+(?:(?://[^\n]*+|/)[^;{=/]*+)*+)(?:;|=[^;/]*;|(?P<body>\{))"
)
_FUNCTION = re.compile(rf"\.(entry|func)\b\s*(?:\([^()]*\)\s*)?({NAME})")
_VARIABLE = re.compile(rf"\.(global|const|shared)\b[^\[,]*?\s({NAME})\s*(?:\[\s*\d*\s*\]\s*)*$")
# A comment or string that would upset the counting of braces. Each pattern starts with a literal, for speed.
_HIDDEN_BRACES = [
    re.compile(each) for each in (r"//[^\n{}]*+[{}]", r'"[^\n"{}]*+[{}]', r"/\*(?![^\n{}]*\*/)")
]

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
    if any(pattern.search(text) for pattern in _HIDDEN_BRACES):
        raise UnfamiliarPtxError
    items, position = [], 0
    while position < len(text):
        match = _NEXT.match(text, position)
        if match is None:
            raise UnfamiliarPtxError
        position = _end_of_body(text, match.end()) if match["body"] else match.end()
        if (head := match["head"]) and not head.startswith(".pragma"):
            declared = _FUNCTION.search(head) or _VARIABLE.search(head)
            if declared is None:
                raise UnfamiliarPtxError
            items.append(Item(declared[1], declared[2], match.start(), match.end(), position))
    return items


def _end_of_body(text: str, start: int) -> int:
    # Compilers put a function's last brace first on its line, which saves visiting every vector operand.
    for closing in ("\n}", "}"):
        depth, end = 1, start
        while depth > 0 and (found := text.find(closing, end)) >= 0:
            found += len(closing)
            depth += text.count("{", end, found) - text.count("}", end, found)
            end = found
        if depth == 0 and all(text.find(word, start, end) < 0 for word in (".entry", ".func", ".section")):
            return end
    raise UnfamiliarPtxError


def replaced(text: str, edits: Iterable[Edit]) -> str:
    """Apply edits that are in order, and keep the number of lines."""
    pieces, position = [], 0
    for start, end, new in edits:
        pieces += [text[position:start], new, "\n" * text.count("\n", start, end)]
        position = end
    return "".join([*pieces, text[position:]])
