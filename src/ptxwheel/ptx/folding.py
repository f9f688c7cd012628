"""What an integer or predicate instruction gives, when enough of its operands are known."""

import functools
import operator
from collections.abc import Callable

from ptxwheel.ptx.operands import integer_literal, quotient

Value = int | None
"""None is unknown. A number stands for its low bits, so each reader narrows it to its own type."""
Operand = Callable[[int], Value]
"""Gives the source operand with that index. It is only asked for those that are needed."""

_TYPES = {"pred", *(f"{kind}{bits}" for kind in "sub" for bits in (16, 32, 64))}
_SOURCE_TYPES = {f"{kind}{bits}" for kind in "su" for bits in (8, 16, 32, 64)}

_UNARY: dict[str, Callable[[int], int]] = {
    "mov": int,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": abs,
}
_BINARY: dict[str, Callable[[int, int], Value]] = {
    "add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "div": lambda a, b: quotient(a, b) if b > 0 else None,
    "rem": lambda a, b: a % b if a >= 0 and b > 0 else None,
}  # fmt: skip
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "setp.eq": operator.eq, "setp.ne": operator.ne, "setp.lt": operator.lt, "setp.le": operator.le,
    "setp.gt": operator.gt, "setp.ge": operator.ge,
}  # fmt: skip
_DECIDED_BY_ONE = ("and", "or", "mul.lo")  # for some values of one operand, the other does not matter
_SHIFTS = {"shl": operator.lshift, "shr": operator.rshift}


def literal(text: str) -> Value:
    """An integer with or without a minus. Longer expressions are left to the assembler."""
    value = integer_literal(text.removeprefix("-"))
    return None if value is None or value >> 64 else -value if text[0] == "-" else value


def _narrowed(value: Value, type_name: str) -> Value:
    if value is None:
        return None
    if type_name == "pred":
        return value & 1 if -1 <= value <= 1 else None
    bits = int(type_name[1:])
    value &= (1 << bits) - 1
    return value - (1 << bits) if type_name[0] == "s" and value >> bits - 1 else value


@functools.cache
def _parse(opcode: str) -> tuple[str, str, str | None] | None:
    """The operation with all its modifiers, its type, and the source's type if it is a plain conversion."""
    match opcode.split("."):
        case ["cvt", type_name, source_type] if type_name in _TYPES and source_type in _SOURCE_TYPES:
            return "cvt", type_name, source_type
        case [*operation, type_name] if type_name in _TYPES:
            return ".".join(operation), type_name, None
    return None


def result_of(opcode: str, count: int, operand: Operand) -> Value:
    """Return the result of an instruction that has `count` source operands."""
    if not (parsed := _parse(opcode)):
        return None
    name, type_name, source_type = parsed

    def read(index: int, as_type: str = type_name) -> Value:
        return _narrowed(operand(index), as_type)

    result: Value = None
    if count == 1 and source_type:
        result = read(0, source_type)
    elif count == 1 and name in _UNARY:
        result = None if (a := read(0)) is None else _UNARY[name](a)
        result = result & 1 if result is not None and type_name == "pred" else result
    elif count == 2 and name in _COMPARISONS:
        return None if (a := read(0)) is None or (b := read(1)) is None else int(_COMPARISONS[name](a, b))
    elif count == 2 and name in _SHIFTS:
        if (a := read(0)) is not None and (b := read(1, "u32")) is not None:
            result = _SHIFTS[name](a, min(b, 64))
    elif count == 2 and name in _BINARY:
        a = read(0)
        if a is not None or name in _DECIDED_BY_ONE:
            result = _binary(name, type_name, a, read(1))
    elif count == 3 and name == "selp":
        condition = read(2, "pred")
        result = read(1 - condition) if condition is not None else a if (a := read(0)) == read(1) else None
    return _narrowed(result, type_name)


def _binary(name: str, type_name: str, a: Value, b: Value) -> Value:
    if name in ("and", "mul.lo") and 0 in (a, b):
        return 0
    if name == "or" and type_name == "pred" and 1 in (a, b):
        return 1
    return None if a is None or b is None else _BINARY[name](a, b)
