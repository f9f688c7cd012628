"""The operands of instructions and the initial values of variables, with their constant expressions."""

import operator
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from ptxwheel.ptx.tokens import PtxSyntaxError, Tokens, is_name


class Symbol(NamedTuple):
    """A register, variable, function or label, as in `!p`, `v.x`, `table+4` and `table[1]`."""

    name: str
    negated: bool = False
    component: str = ""
    offset: int | None = None
    element: int | None = None


class Float(NamedTuple):
    bits: int
    size: int  # in bytes


class Group(NamedTuple):
    """A vector or an array's value in braces, or a call's arguments in round brackets."""

    parts: tuple["Operand", ...]


class Address(NamedTuple):
    """In square brackets. Textures and tensor maps have further parts after the base."""

    parts: tuple["Operand", ...]
    offset: int


class Pair(NamedTuple):
    """Two destinations, as in `d|p`."""

    parts: tuple["Operand", "Operand"]


class Applied(NamedTuple):
    """In an initial value: `generic(x)+4`, or a mask that picks one byte, such as `0xFF00(x)`."""

    function: str | int
    argument: "Operand"
    offset: int | None = None


Operand = int | Float | Symbol | Group | Address | Pair | Applied

_INTEGER = re.compile(r"(?:0[xX]([0-9a-fA-F]{1,32})|0[bB]([01]{1,64})|(0[0-7]{0,22})|([1-9][0-9]{0,19}))U?")
_FLOAT_BITS = re.compile(r"0(?:[fF][0-9a-fA-F]{8}|[dD][0-9a-fA-F]{16})")
_DECIMAL = re.compile(r"(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?", re.ASCII)
_DEEPEST = 32
_WARP_SIZE = "WARP_SZ"


def quotient(a: int, b: int) -> int:
    """Rounded towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "~": operator.invert}
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {  # with C's precedence
    "|": (1, operator.or_), "^": (2, operator.xor), "&": (3, operator.and_),
    "<<": (4, lambda a, b: a << (b & 63)), ">>": (4, lambda a, b: a >> (b & 63)),
    "+": (5, operator.add), "-": (5, operator.sub),
    "*": (6, operator.mul), "/": (6, quotient), "%": (6, lambda a, b: a % 2**64 % (b % 2**64)),
}  # fmt: skip


def signed64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def integer_literal(token: str) -> int | None:
    if token == _WARP_SIZE:
        return 32
    match = _INTEGER.fullmatch(token)
    return int(match[group], (16, 2, 8, 10)[group - 1]) if match and (group := match.lastindex) else None


def parse_operand(code: str) -> Operand:
    if is_name(name := code.strip()) and name != _WARP_SIZE:  # most are, and need no cursor
        return Symbol(name)
    tokens = Tokens(code)
    operand = _operand(tokens, 0)
    tokens.expect("")
    return operand


def read_integer(tokens: Tokens) -> int:
    """A constant expression."""
    return signed64(_expression(tokens, 0, 0))


def _operand(tokens: Tokens, depth: int) -> Operand:
    if depth > _DEEPEST:
        raise PtxSyntaxError("an operand is nested too deeply")
    if tokens.accept("{"):
        return Group(_parts(tokens, "}", depth))
    if tokens.accept("["):
        parts = _parts(tokens, "]", depth)
        if not parts:
            raise PtxSyntaxError("an address is missing")
        if isinstance(base := parts[0], Symbol) and base.offset is not None:
            return Address((base._replace(offset=None), *parts[1:]), base.offset)
        return Address(parts, 0)
    start = tokens.position
    if tokens.accept("("):
        if tokens.next == ")" or _at_symbol(tokens):
            return Group(_parts(tokens, ")", depth))
        tokens.seek(start)
        return _number_or_arguments(tokens, depth)
    value = _symbol(tokens) if _at_symbol(tokens) else _number(tokens)
    if (isinstance(value, int) or value == Symbol("generic")) and tokens.accept("("):
        argument = _operand(tokens, depth + 1)
        tokens.expect(")")
        return Applied(value if isinstance(value, int) else "generic", argument, _offset(tokens))
    return Pair((value, _symbol(tokens))) if tokens.accept("|") else value


def _number_or_arguments(tokens: Tokens, depth: int) -> Operand:
    """`(1 + 2) * 3` is a number and `(1, x)` is a group. A lone `(1)` counts as a number."""
    start = tokens.position
    tokens.expect("(")
    first = _number(tokens)
    if tokens.accept(","):
        return Group((first, *_parts(tokens, ")", depth)))
    if isinstance(first, Float):
        tokens.expect(")")
        return Group((first,))
    tokens.seek(start)
    return read_integer(tokens)


def _parts(tokens: Tokens, closer: str, depth: int) -> tuple[Operand, ...]:
    parts: list[Operand] = []
    while tokens.next != closer:
        if parts:
            tokens.expect(",")
        parts.append(_operand(tokens, depth + 1))
    tokens.take()
    return tuple(parts)


def _at_symbol(tokens: Tokens) -> bool:
    return tokens.next == "!" or (tokens.at_name and tokens.next != _WARP_SIZE)


def _symbol(tokens: Tokens) -> Symbol:
    negated, name = tokens.accept("!"), tokens.name()
    component = tokens.take() if tokens.next.startswith(".") else ""
    if tokens.accept("["):
        element = read_integer(tokens)
        tokens.expect("]")
        return Symbol(name, negated, component, element=element)
    return Symbol(name, negated, component, _offset(tokens))


def _offset(tokens: Tokens) -> int | None:
    return read_integer(tokens) if tokens.next in ("+", "-") else None


def _number(tokens: Tokens) -> int | Float:
    start = tokens.position
    is_negative = tokens.next in ("+", "-") and tokens.take() == "-"
    if _FLOAT_BITS.fullmatch(tokens.next):
        digits = tokens.take()[2:]
        bits, size = int(digits, 16), len(digits) // 2
    elif _DECIMAL.fullmatch(tokens.next):
        bits, size = int.from_bytes(struct.pack(">d", float(tokens.take()))), 8
    else:
        if tokens.position != start:
            tokens.seek(start)
        return read_integer(tokens)
    return Float(bits ^ is_negative << 8 * size - 1, size)


def _expression(tokens: Tokens, weakest: int, depth: int) -> int:
    value = _term(tokens, depth)
    while (binary := _BINARY.get(tokens.next)) and binary[0] > weakest:
        tokens.take()
        try:
            value = binary[1](value, _expression(tokens, binary[0], depth + 1))
        except ZeroDivisionError:
            raise PtxSyntaxError("a quotient by zero is not an integer") from None
        value = value if abs(value) < 2**64 else signed64(value)
    return value


def _term(tokens: Tokens, depth: int) -> int:
    if depth > _DEEPEST:
        raise PtxSyntaxError("an expression is nested too deeply")
    if tokens.next in _UNARY:
        return _UNARY[tokens.take()](_term(tokens, depth + 1))
    if tokens.accept("("):
        value = _expression(tokens, 0, depth + 1)
        tokens.expect(")")
        return value
    literal = integer_literal(tokens.next)
    if literal is None:
        raise tokens.unexpected("an integer")
    tokens.take()
    return literal
