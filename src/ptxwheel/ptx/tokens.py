"""PTX's tokens, as `ptxas` reads them."""

import re
from collections.abc import Callable, Iterator

NAME = r"(?:[A-Za-z_$]|%(?=[\w$]))[\w$]*+"
WORD = r"\.\w++(?:::\w++)*+"
"""A directive, a type, or a modifier of an instruction."""
STRING = r'"[^"]*+"'
"""It has no escapes, and may span lines."""
_NUMBER = r"0[xXfFdDbB]\w++|(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?\w*+"

_TOKEN = re.compile(rf"\s*+(?:(?P<name>{NAME})|({_NUMBER}|{WORD}|{STRING}|<<|>>|\S|\Z))", re.ASCII)
_NAME = re.compile(NAME, re.ASCII)
_NAME_IN_TEXT = re.compile(rf"(?<![\w$%.:]){NAME}|(?<=[^:]:){NAME}", re.ASCII)
# One that is never closed runs to the end, or each of many would be searched to the end.
_NOT_CODE = re.compile(r'"[^"]*+"?|//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)|#[ \t]*+(?:line\b|\d)[^\n]*+')
_BRACKET_OR_COMMA = re.compile(r"[,(){}\[\]]")


class PtxSyntaxError(ValueError):
    """Text that the parser does not understand. `line` is 0 until a caller that knows it adds it."""

    line = 0

    def at(self, text: str, position: int) -> "PtxSyntaxError":
        self.line = self.line or text.count("\n", 0, position) + 1
        return self


def excerpt(text: str) -> str:
    words = " ".join(text[:200].split())
    return f"`{words[:60]}{'...' * (len(words) > 60)}`"


def only_code(text: str) -> str:
    """The text with spaces for comments, line markers and the insides of strings. Positions stay the same."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        spaces = "\n".join(" " * len(line) for line in found.split("\n"))
        if found[0] == '"' and found[1:].endswith('"'):
            return f'"{spaces[1:-1]}"'
        if found[0] == '"' or (found.startswith("/*") and not found[2:].endswith("*/")):
            raise PtxSyntaxError(f"{excerpt(found)} is never closed").at(text, match.start())
        return spaces

    return _replace_what_is_not_code(text, blank)


def without_comments(text: str) -> str:
    """The same lines, with strings kept."""
    return _replace_what_is_not_code(
        text, lambda m: m[0] if m[0][0] in '"#' else "\n" * m[0].count("\n") or " "
    )


def _replace_what_is_not_code(text: str, replacement: Callable[[re.Match[str]], str]) -> str:
    """As `_NOT_CODE.sub` would, but `find` gets through megabytes of instructions many times sooner."""
    pieces: list[str] = []
    copied = position = 0
    next_of = dict.fromkeys('"/#', -1)
    while True:
        for character, place in next_of.items():
            if place < position:
                next_of[character] = text.find(character, position) % (len(text) + 1)
        if (start := min(next_of.values())) == len(text):
            return "".join([*pieces, text[copied:]])
        position = start + 1
        if match := _NOT_CODE.match(text, start):
            pieces += [text[copied:start], replacement(match)]
            copied = position = match.end()


def is_name(token: str) -> bool:
    return bool(_NAME.fullmatch(token))


def names_in(code: str) -> list[str]:
    """The identifiers in code. In whole statements, the names of instructions are among them."""
    return _NAME_IN_TEXT.findall(code)


def placed_names(code: str, start: int, end: int) -> Iterator[re.Match[str]]:
    return _NAME_IN_TEXT.finditer(code, start, end)


def split_commas(code: str) -> list[str]:
    """The parts between commas that are outside all brackets. There are none in blank text."""
    if "{" not in code and "(" not in code and ("[" not in code or "," not in code[code.index("[") :]):
        return code.split(",") if code.strip() else []
    parts, start, depth = [], 0, 0
    for match in _BRACKET_OR_COMMA.finditer(code):
        if match[0] != ",":
            depth += 1 if match[0] in "({[" else -1
        elif not depth:
            parts.append(code[start : match.start()])
            start = match.end()
    return [*parts, code[start:]]


class Tokens:
    """A cursor over code. `next` is the token that comes next, and is empty at the end."""

    def __init__(self, code: str, start: int = 0) -> None:
        self.code = code
        self.seek(start)

    def seek(self, position: int) -> None:
        self.position = position
        """The end of the last token that was taken."""
        match = _TOKEN.match(self.code, position)
        assert match
        self.next: str = match[1] or match[2]
        self.at_name = bool(match[1])
        self.start = match.end() - len(self.next)
        """Where `next` starts."""

    def take(self) -> str:
        token = self.next
        self.seek(self.start + len(token))
        return token

    def accept(self, token: str) -> bool:
        return self.next == token and bool(self.take())

    def expect(self, token: str) -> None:
        if self.next != token:
            raise self.unexpected(f"`{token}`" if token else "nothing more")
        self.take()

    def name(self) -> str:
        if not self.at_name:
            raise self.unexpected("a name")
        return self.take()

    def skip_to(self, character: str) -> None:
        """Make the first such character the next token."""
        if (position := self.code.find(character, self.start)) < 0:
            raise PtxSyntaxError(f"{excerpt(self.code[self.start :])} has no closing `{character}`")
        self.seek(position)

    def unexpected(self, wanted: str) -> PtxSyntaxError:
        found = excerpt(self.code[self.start : self.start + 200]) if self.next else "the end"
        return PtxSyntaxError(f"expected {wanted}, and found {found}")
