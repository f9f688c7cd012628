"""PTX's numbers, and its constant expressions over integers."""

import ast
import operator
import re
import struct
from collections.abc import Callable

from ptxwheel.cpu.decoder.program import Operand, StatementError, Tag, excerpt

_INTEGER = re.compile(r"\b(?:0[xX]([0-9a-fA-F]{1,32})|0[bB]([01]{1,64})|(0[0-7]{0,22})|([1-9]\d{0,19}))U?\b")
_FLOAT_BITS = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL = re.compile(r"[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?", re.ASCII)
_LONGEST_EXPRESSION = 200


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: _quotient,
    ast.Mod: lambda a, b: a % 2**64 % (b % 2**64), ast.LShift: lambda a, b: a << (b & 63),
    ast.RShift: lambda a, b: a >> (b & 63), ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.BitXor: operator.xor, ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
}  # fmt: skip


def signed64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _digits(match: re.Match[str]) -> int:
    group = match.lastindex or 0
    return int(match[group], (16, 2, 8, 10)[group - 1])


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.UnaryOp):
        return _OPERATORS[type(node.op)](_evaluate(node.operand))
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError(node)


def integer(text: str) -> int:
    text = text.strip()
    if match := _INTEGER.fullmatch(text.removeprefix("-")):
        return signed64(-_digits(match) if text[0] == "-" else _digits(match))
    try:
        plain = _INTEGER.sub(lambda match: str(_digits(match)), text.replace("WARP_SZ", "32"))
        if len(text) > _LONGEST_EXPRESSION or not re.fullmatch(r"[-+*/%<>&|^~()0-9 \t]+", plain):
            raise ValueError(text)
        # Python gives these operators C's precedence.
        return signed64(_evaluate(ast.parse(re.sub(r"(?<=[\d)])\s*\(", "?", plain), mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        raise StatementError(f"{excerpt(text)} is not an integer") from None


def number(text: str) -> Operand:
    if match := _FLOAT_BITS.fullmatch(text):
        if match[2]:
            return Operand(Tag.FLOAT32, int(match[2], 16) ^ len(match[1]) << 31)
        return Operand(Tag.FLOAT64, signed64(int(match[3], 16) ^ len(match[1]) << 63))
    if _DECIMAL.fullmatch(text):
        return Operand(Tag.FLOAT64, struct.unpack("<q", struct.pack("<d", float(text)))[0])
    return Operand(Tag.INTEGER, integer(text))


def as_bytes(literal: Operand, kind: str, size: int) -> bytes:
    """A literal as one element of a variable, whose type has the letter `kind`."""
    own_size = {Tag.FLOAT32: 4, Tag.FLOAT64: 8}.get(literal.tag, size)
    bits: bytes = (literal.value % 256**own_size).to_bytes(own_size, "little")
    if own_size == size and (kind != "f" or literal.tag != Tag.INTEGER):
        return bits
    formats = {2: "<e", 4: "<f", 8: "<d"}
    value = literal.value if literal.tag == Tag.INTEGER else struct.unpack(formats[own_size], bits)[0]
    try:
        return struct.pack(formats[size], value)
    except (KeyError, OverflowError):
        raise StatementError(f"{value} does not fit in {size} bytes") from None
