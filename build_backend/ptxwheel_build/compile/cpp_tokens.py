"""Splits preprocessed C++ into tokens, and nests them by their brackets."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ptxwheel_build.compile.compiler import marked_path

_TOKEN = re.compile(
    r"""[ \t]*+(
      \n[ \t]*\#.* | \n
    | (?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\((?s:.*?)\)(?P=delimiter)"
    | (?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')
    | \.?\d(?:[eEpP][+-]|'?[\w.])*+
    | [\w$]+ | :: | \.\.\. | -> | << | [<=!]= | \S
    )""",
    re.VERBOSE,
)
_LINE_MARKER = re.compile(r'\n#(?:line)? (\d+)(?: "(.*)")?')
_OPENERS, _CLOSERS = set("([{"), set(")]}")


class Token(NamedTuple):
    text: str
    file: str
    line: int


class Node(NamedTuple):
    """A token, or an opening bracket with all that it encloses."""

    text: str
    file: str = ""
    """Where a bracket closes, as the line marker spells it."""
    inside: Callable[[], list["Node"]] = list
    """Made on demand, since most of a text is in the bodies of functions."""


def tokens(text: str) -> Iterator[Token]:
    """Directives are left out."""
    file, line = "", 0
    for word in _words(text):
        if word[0] != "\n":
            yield Token(word, file, line)
        line += word.count("\n")
        if marker := _LINE_MARKER.match(word):
            line = int(marker[1]) - 1  # it numbers the next line
            file = marked_path(marker[2]) if marker[2] else file


def nested(text: str) -> list[Node]:
    """Nest by round, square and curly brackets. Where they do not match, the compile will fail."""
    words = _words(text)
    file, unclosed, brackets = "", [], {}
    for place, word in enumerate(words):
        if word in _OPENERS:
            unclosed.append(place)
        elif word in _CLOSERS and unclosed:
            brackets[unclosed.pop()] = place, file
        elif word[0] == "\n" and (marker := _LINE_MARKER.match(word)):
            file = marker[2] or file

    def level(place: int, end: int) -> list[Node]:
        nodes = []
        while place < end:
            if place in brackets:
                closer, spelt = brackets[place]
                nodes.append(Node(words[place], spelt, functools.partial(level, place + 1, closer)))
                place = closer
            elif words[place][0] != "\n":
                nodes.append(Node(words[place]))
            place += 1
        return nodes

    return level(0, len(words))


def _words(text: str) -> list[str]:
    """With line ends and directives. `>>` is two tokens, as at the end of two template argument lists."""
    return [word for word, _ in _TOKEN.findall(f"\n{text}")]


def with_angles_nested(nodes: Iterable[Node]) -> list[Node]:
    """Nest each `<` after a name up to its `>`, as a node "<>". One that nothing closes is an operator."""
    result: list[Node] = []
    open_angles: list[int] = []
    for node in nodes:
        if node.text == ">" and open_angles:
            start = open_angles.pop()
            result[start:] = [Node("<>", inside=result[start + 1 :].copy)]
            continue
        if node.text == "<" and result and result[-1].text.isidentifier():
            open_angles.append(len(result))
        result.append(node)
    return result
