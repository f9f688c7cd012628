"""Splits preprocessed C++ into tokens, and nests them by their brackets."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ptxwheel_build.compile.compiler import marked_path

_TOKEN = re.compile(
    r"""
      \n[ \t]*\#.* | \n
    | (?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\((?s:.*?)\)(?P=delimiter)"
    | (?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')
    | \.?\d(?:[eEpP][+-]|'?[\w.])*+
    | [\w$]+ | :: | \.\.\. | -> | << | [<=!]= | \S
    """,
    re.VERBOSE,
)
_LINE_MARKER = re.compile(r'\n#(?:line)? (\d+)(?: "(.*)")?')
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str
    file: str
    line: int


class Node(NamedTuple):
    """A token, or an opening bracket with all that it encloses."""

    text: str
    file: str
    inside: list["Node"]


def tokens(text: str) -> Iterator[Token]:
    """Directives are left out. `>>` is two tokens, as at the end of two template argument lists."""
    file, line = "", 0
    for match in _TOKEN.finditer(f"\n{text}"):
        word = match[0]
        if word[0] != "\n":
            yield Token(word, file, line)
        line += word.count("\n")
        if word[0] == "\n" and (marker := _LINE_MARKER.match(word)):
            line = int(marker[1]) - 1  # it numbers the next line
            file = marked_path(marker[2]) if marker[2] else file


def nested(flat: Iterable[Token]) -> list[Node]:
    """Nest by round, square and curly brackets. Where they do not match, the compile will fail."""
    levels = [Node("", "", [])]
    for text, file, _ in flat:
        if text == _CLOSERS.get(levels[-1].text):
            levels.pop()
        else:
            levels[-1].inside.append(node := Node(text, file, []))
            if text in _CLOSERS:
                levels.append(node)
    return levels[0].inside


def with_angles_nested(nodes: Iterable[Node]) -> list[Node]:
    """Nest each `<` after a name up to its `>`, as a node "<>". One that nothing closes is an operator."""
    result: list[Node] = []
    open_angles: list[int] = []
    for node in nodes:
        if node.text == ">" and open_angles:
            start = open_angles.pop()
            result[start:] = [Node("<>", node.file, result[start + 1 :])]
            continue
        if node.text == "<" and result and result[-1].text.isidentifier():
            open_angles.append(len(result))
        result.append(node)
    return result
