"""The statements of a function's body. Their operands stay text, for `operands` to parse when it matters."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ptxwheel.ptx.declarations import DECLARING, Declaration, read_declaration
from ptxwheel.ptx.module import Function, PtxModule
from ptxwheel.ptx.tokens import NAME, WORD, PtxSyntaxError, Tokens, excerpt


class Instruction(NamedTuple):
    opcode: str
    """With its modifiers, such as "ld.global.u32"."""
    guard: str
    """Such as "%p1" or "!%p1", or empty."""
    operands: str
    start: int
    end: int


class Label(NamedTuple):
    name: str
    start: int
    end: int


class Brace(NamedTuple):
    """Opens or closes a nested scope, which is what inline assembly and calls make."""

    opens: bool
    start: int
    end: int


class Location(NamedTuple):
    """`.loc`: the file, line and column of the source, and those of the call if it was inlined."""

    place: tuple[int, ...]
    inlined_at: tuple[int, ...] | None
    function_name: str
    start: int
    end: int


class BodyDirective(NamedTuple):
    """Such as `.pragma`, `.branchtargets` and `.callprototype`."""

    name: str
    arguments: str
    start: int
    end: int


Statement = Instruction | Label | Brace | Location | BodyDirective | Declaration

_new: Callable[..., Instruction] = tuple.__new__  # skips the slower keyword handling

_PLACE = r"\d{1,9}+\s++\d{1,9}+\s++\d{1,9}+"
_LOCATION = rf"""\.loc\s++(?P<place>{_PLACE})
    (?:\s*+,\s*+function_name\s++(?P<function>(?:{NAME}|{WORD})(?:\s*+\+\s*+\d++)?)
       \s*+,\s*+inlined_at\s++(?P<caller>{_PLACE}))?+"""
_STATEMENT = re.compile(
    rf"""\s*+(?P<statement>
        (?:@\s*+(?P<guard>!?\s*+{NAME})\s*+)?+
        (?P<opcode>[A-Za-z_][\w.]*+(?:::[\w.]++)*+) (?P<spaced>(?:\s++(?:{WORD})++)*+) (?!\s*+:|[$])
        (?P<operands>[^;]*+);
      | (?P<label>{NAME})\s*+:
      | (?P<brace>[{{}}])
      | {_LOCATION}
      | (?P<target>\.target)\s++\w++(?:\s*+,\s*+\w++)*+
      | (?P<directive>(?!\.(?:loc|file|target)\b){WORD})(?P<arguments>[^;]*+);
      | \S | \Z
    )""",
    re.VERBOSE | re.ASCII,
)


def statements(module: PtxModule, function: Function) -> Iterator[Statement]:
    """Raises PtxSyntaxError at the first text that is no statement."""
    code = module.code
    for match in _STATEMENT.finditer(code, function.body, function.end - 1):
        start, end = match.span(1)
        guard, opcode, spaced, operands = match.group(2, 3, 4, 5)
        if opcode:
            opcode = opcode + "".join(spaced.split()) if spaced else opcode
            yield _new(Instruction, (opcode, "".join(guard.split()) if guard else "", operands, start, end))
        elif match["label"]:
            yield Label(match["label"], start, end)
        elif match["brace"]:
            yield Brace(match["brace"] == "{", start, end)
        elif match["place"]:
            yield _location(match, start, end)
        elif match["directive"] in DECLARING:
            try:
                yield read_declaration(Tokens(code, start))
            except PtxSyntaxError as error:
                raise error.at(code, start) from None
        elif match["directive"]:
            yield BodyDirective(match["directive"], match["arguments"], start, end)
        elif match["target"]:
            yield BodyDirective(".target", code[match.end("target") : end], start, end)
        elif start < end:
            raise PtxSyntaxError(f"{excerpt(code[start : start + 200])} is not a statement").at(code, start)


def locations(module: PtxModule, function: Function) -> Iterator[Location]:
    """Far quicker than picking them from `statements`."""
    for match in re.compile(_LOCATION, re.VERBOSE | re.ASCII).finditer(
        module.code, function.body, function.end
    ):
        yield _location(match, *match.span())


def _location(match: re.Match[str], start: int, end: int) -> Location:
    place, caller = (tuple(map(int, (match[group] or "").split())) for group in ("place", "caller"))
    return Location(place, caller or None, match["function"] or "", start, end)


def mentioning(module: PtxModule, function: Function, text: str) -> Iterator[Statement]:
    """The statements of a function, or none if a quick search shows that it lacks some text."""
    return (
        statements(module, function) if module.text.find(text, function.body, function.end) >= 0 else iter(())
    )
