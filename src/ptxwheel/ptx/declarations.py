"""Declarations of registers, variables and parameters."""

from typing import NamedTuple

from ptxwheel.ptx.operands import integer_literal, read_integer
from ptxwheel.ptx.tokens import PtxSyntaxError, Tokens, split_commas

LINKAGES = (".visible", ".extern", ".weak", ".common")
SPACES = (".reg", ".global", ".const", ".shared", ".local", ".param", ".tex")
DECLARING = frozenset((*LINKAGES, *SPACES, ".align", ".attribute"))
"""The words that a declaration may start with."""
_LANES = {".v2": 2, ".v4": 4, ".v8": 8}


class Declarator(NamedTuple):
    name: str
    start: int
    """Where the name is."""
    range_size: int | None = None
    """`%r<9>` declares nine names, from %r0 to %r8."""
    dimensions: tuple[int, ...] = ()
    """0 stands for one that is left open."""
    initial: str = ""
    """The code of the initial value, which may be long, and is parsed only where it is needed."""


class Declaration(NamedTuple):
    linkage: str
    space: str
    type: str
    """Each is a word with its dot, such as ".visible", ".global" and ".b32". The linkage may be empty."""
    lanes: int
    alignment: int
    """0 where none is stated."""
    declarators: tuple[Declarator, ...]
    start: int
    end: int


def read_declaration(tokens: Tokens, *, is_parameter: bool = False) -> Declaration:
    """Up to and with its semicolon. A parameter has none, and declares one name."""
    start, linkage, space, type_name, lanes, alignment = tokens.start, "", "", "", 1, 0
    of_pointee = False  # what follows .ptr describes the memory that is pointed to
    while tokens.next.startswith("."):
        word = tokens.take()
        if word == ".align":
            stated = read_literal(tokens)
            alignment = alignment if of_pointee else stated
        elif word == ".attribute":
            skip_brackets(tokens)
        elif word == ".ptr" or of_pointee:
            of_pointee = True
        elif word in LINKAGES:
            linkage = word
        elif word in SPACES:
            space = word
        elif word in _LANES:
            lanes = _LANES[word]
        elif not type_name:
            type_name = word
        else:
            raise PtxSyntaxError(f"a declaration has both {type_name} and {word}")
    if not (space and type_name) or alignment & (alignment - 1):
        raise PtxSyntaxError(
            "a declaration needs a state space, a type and an alignment that is a power of 2"
        )
    if is_parameter:
        declarators = [_declarator(tokens)]
    else:
        position = tokens.start
        tokens.skip_to(";")
        declarators = []
        for part in split_commas(tokens.code[position : tokens.start]) or [""]:
            own = Tokens(part)
            declarator = _declarator(own)
            if not own.accept("="):
                own.expect("")
            initial = part[own.start :].rstrip()
            declarators.append(declarator._replace(start=position + declarator.start, initial=initial))
            position += len(part) + 1
        tokens.take()
    return Declaration(
        linkage, space, type_name, lanes, alignment, tuple(declarators), start, tokens.position
    )


def _declarator(tokens: Tokens) -> Declarator:
    start, name = tokens.start, tokens.name()
    range_size, dimensions = None, []
    if tokens.accept("<"):
        range_size = read_literal(tokens)
        tokens.expect(">")
    while tokens.accept("["):
        dimensions.append(0 if tokens.next == "]" else read_integer(tokens))
        tokens.expect("]")
    return Declarator(name, start, range_size, tuple(dimensions))


def read_literal(tokens: Tokens) -> int:
    if (value := integer_literal(tokens.next)) is None:
        raise tokens.unexpected("an integer")
    tokens.take()
    return value


def skip_brackets(tokens: Tokens) -> None:
    tokens.expect("(")
    depth = 1
    while depth:
        if not tokens.next:
            raise tokens.unexpected("`)`")
        depth += {"(": 1, ")": -1}.get(tokens.take(), 0)


def place_in_range(name: str) -> tuple[str, int | None]:
    """`%r12` and `%r012` are both number 12 of a range `%r`. The number is None for a name that has none."""
    prefix = name.rstrip("0123456789")
    return prefix, int(name[len(prefix) :]) if 0 < len(name) - len(prefix) < 20 else None
