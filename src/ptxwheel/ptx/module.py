"""A module's outline: its directives, variables and functions. `statements` reads a function's body."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ptxwheel.ptx.declarations import (
    DECLARING,
    LINKAGES,
    Declaration,
    read_declaration,
    skip_brackets,
)
from ptxwheel.ptx.operands import integer_literal
from ptxwheel.ptx.tokens import PtxSyntaxError, Tokens, only_code

# The next brace, apart from pairs with none inside, such as vectors.
_BRACE = re.compile(r"(?:[^{}]++|\{[^{}]*+\})*+([{}])")
_STARTS_AN_ITEM = DECLARING | {".entry", ".func", ".file", ".section", ".alias"}
_VERSION = re.compile(r"([0-9]{1,3})\.([0-9]{1,3})")


class Directive(NamedTuple):
    """Anything at the top of a module that is no function or variable."""

    name: str
    arguments: tuple[str, ...]
    """Its tokens without the commas. A string has its quotes, and a section only its name."""
    start: int
    end: int


class Function(NamedTuple):
    name: str
    is_kernel: bool
    linkage: str
    results: tuple[Declaration, ...]
    parameters: tuple[Declaration, ...]
    attributes: Mapping[str, tuple[int, ...]]
    """Such as `.maxntid 128, 1, 1`, by their words."""
    start: int
    body: int
    """Just after the opening brace. It is the same as `end` for a function that is only declared."""
    end: int

    @property
    def is_defined(self) -> bool:
        return self.body < self.end


Item = Directive | Declaration | Function


class Edit(NamedTuple):
    start: int
    end: int
    replacement: str = ""


class PtxModule:
    """Raises PtxSyntaxError. Positions count in `text`, and equally in `code`, which has no comments."""

    def __init__(self, text: str) -> None:
        self.text, self.code = text, only_code(text)
        self.items: list[Item] = []
        tokens = Tokens(self.code)
        while tokens.next:
            start = tokens.start
            try:
                self.items.append(self._item(tokens))
            except PtxSyntaxError as error:
                raise error.at(text, start) from None
        self.functions = [item for item in self.items if isinstance(item, Function) and item.is_defined]
        """Those that have a body."""

    def directives(self, name: str) -> list[Directive]:
        return [item for item in self.items if isinstance(item, Directive) and item.name == name]

    def variables(self) -> Iterator[Declaration]:
        return (item for item in self.items if isinstance(item, Declaration))

    def header(self) -> tuple[tuple[int, int], Directive]:
        """The version, and the `.target` directive."""
        first = [item for item in self.items[:2] if isinstance(item, Directive)]
        version = [each.name for each in first] == [".version", ".target"] and first[0].arguments[0]
        if not (match := _VERSION.fullmatch(version or "")):
            raise PtxSyntaxError("it does not start with `.version` and `.target`").at(self.text, 0)
        return (int(match[1]), int(match[2])), first[1]

    def edited(self, edits: Iterable[Edit], *, keep_lines: bool = False) -> str:
        """The text after edits that are in order. With `keep_lines`, each remaining line keeps its number."""
        pieces, position = [], 0
        for start, end, replacement in edits:
            lines = self.text.count("\n", start, end) if keep_lines else 0
            pieces += [self.text[position:start], replacement, "\n" * lines]
            position = end
        return "".join([*pieces, self.text[position:]])

    def _item(self, tokens: Tokens) -> Item:
        start, linkage = tokens.start, ""
        while tokens.next in LINKAGES:
            linkage = tokens.take()
        if tokens.next in (".entry", ".func"):
            return _function(tokens, linkage, start)
        tokens.seek(start)
        return read_declaration(tokens) if tokens.next in DECLARING else self._directive(tokens)

    def _directive(self, tokens: Tokens) -> Directive:
        if not tokens.next.startswith("."):
            raise tokens.unexpected("a directive")
        start, name, arguments = tokens.start, tokens.take(), []

        def take_argument() -> None:
            arguments.append(self.text[tokens.start : tokens.start + len(tokens.take())])

        if name == ".section":
            take_argument()
            tokens.skip_to("{")
            tokens.seek(_end_of_block(self.code, tokens.start))
        elif name in (".version", ".target", ".address_size", ".file"):  # these have no semicolon
            take_argument()
            while tokens.accept(",") or tokens.next.startswith('"'):
                take_argument()
        else:
            while not tokens.accept(";"):
                if tokens.next in ("", "{"):
                    raise tokens.unexpected("`;`")
                if not tokens.accept(","):
                    take_argument()
        return Directive(name, tuple(arguments), start, tokens.position)


def _function(tokens: Tokens, linkage: str, start: int) -> Function:
    is_kernel = tokens.take() == ".entry"
    if tokens.accept(".attribute"):
        skip_brackets(tokens)
    results, name, parameters = _parameters(tokens), tokens.name(), _parameters(tokens)
    attributes = {}
    while tokens.next.startswith(".") and tokens.next not in _STARTS_AN_ITEM:
        word, numbers = tokens.take(), []
        while (number := integer_literal(tokens.next)) is not None or tokens.next[:1] in ('"', ","):
            numbers += [] if number is None else [number]
            tokens.take()
        if word == ".pragma":
            tokens.expect(";")
        attributes[word] = tuple(numbers)
    if tokens.next == "{":
        body = tokens.start + 1
        tokens.seek(_end_of_block(tokens.code, tokens.start))
    else:
        if tokens.next and tokens.next not in _STARTS_AN_ITEM:  # ptxas needs no semicolon there
            tokens.expect(";")
        body = tokens.position
    return Function(name, is_kernel, linkage, results, parameters, attributes, start, body, tokens.position)


def _parameters(tokens: Tokens) -> tuple[Declaration, ...]:
    parameters: list[Declaration] = []
    if tokens.accept("("):
        while not tokens.accept(")"):
            if parameters:
                tokens.expect(",")
            parameters.append(read_declaration(tokens, is_parameter=True))
    return tuple(parameters)


def _end_of_block(code: str, opening_brace: int) -> int:
    depth, position = 1, opening_brace + 1
    while depth:
        if not (match := _BRACE.match(code, position)):
            raise PtxSyntaxError("the text ends inside a function")
        depth, position = depth + (1 if match[1] == "{" else -1), match.end()
    return position
