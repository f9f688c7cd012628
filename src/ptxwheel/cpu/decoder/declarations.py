"""Declarations of registers and variables, with their initial values."""

import math
import re
from typing import NamedTuple

from ptxwheel.cpu.decoder import literals
from ptxwheel.cpu.decoder.program import Operand, Relocation, Space, StatementError, Tag, Variable, excerpt
from ptxwheel.cpu.decoder.scope import NAME, Scope, split_commas

_SPACES = {"global": Space.GLOBAL, "shared": Space.SHARED, "const": Space.CONST, "local": Space.LOCAL}
_IGNORED = {"visible", "weak", "common", "attribute"}
_QUALIFIER = re.compile(r"\s*\.(?:align\s+(\w+)|([a-z][\w:]*)(?:\s*\([^()]*(?:\([^()]*\))?\s*\))?)")
_TYPE = re.compile(r"(b|s|u|f|bf)(8|16|32|64|128)(x2)?")
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\w+)\s*>\s*)?((?:\[[^\[\]]*\]\s*)*)(?:=(.*))?", re.DOTALL)
_ADDRESS = re.compile(rf"(?:0[xX][fF]{{2}}((?:00)*)\()?(generic\()?\s*({NAME})\s*\)?\s*([-+][^()]*)?\)?")
_LARGEST_VARIABLE = 1 << 30


class _Qualifiers(NamedTuple):
    space: str
    kind: str
    bits: int
    lanes: int  # of a vector
    alignment: int
    external: bool


def _qualifiers(text: str) -> tuple[_Qualifiers, str]:
    space = kind = ""
    bits, lanes, alignment, external, position, of_pointee = 0, 1, 0, False, 0, False
    while match := _QUALIFIER.match(text, position):
        position, word = match.end(), match[2]
        if of_pointee or word in _IGNORED:
            continue
        if match[1]:
            alignment = literals.integer(match[1])
        elif word in (*_SPACES, "reg", "param"):
            space = word
        elif word in ("v2", "v4", "v8"):
            lanes = int(word[1])
        elif word == "pred":
            kind, bits = "p", 1
        elif typed := _TYPE.fullmatch(word):
            kind, bits = ("b", 2 * int(typed[2])) if typed[3] else (typed[1], int(typed[2]))
        elif word in ("extern", "ptr"):
            external, of_pointee = external or word == "extern", word == "ptr"
        else:
            raise StatementError(f"the directive .{word}", unsupported=True)
    if not (space and bits) or not 0 <= alignment <= 1 << 20 or alignment & (alignment - 1):
        raise StatementError(
            f"{excerpt(text)} needs a state space, a type and an alignment that is a power of 2"
        )
    return _Qualifiers(space, kind, bits, lanes, alignment, external), text[position:]


def declare(text: str, scope: Scope, function_index: int, parameter_space: Space = Space.LOCAL) -> list[int]:
    """Declare the names of one statement, and return their operands."""
    qualifiers, rest = _qualifiers(text)
    declared = []
    for declarator in split_commas(rest):
        match = _DECLARATOR.fullmatch(declarator)
        if not match:
            raise StatementError(f"{excerpt(declarator)} is not a declaration")
        name, count, dimensions, initial = match.groups()
        scope.known.clear()  # the name may hide one that has been used
        if qualifiers.space == "reg":
            declared += _registers(scope, qualifiers, name, count)
            continue
        if count or qualifiers.kind == "p":
            raise StatementError(f"the declaration {excerpt(text)}", unsupported=True)
        space = _SPACES.get(qualifiers.space, parameter_space)
        if space == Space.LOCAL and function_index < 0:
            raise StatementError("local variables outside a function", unsupported=True)
        element = qualifiers.bits // 8 * qualifiers.lanes
        variable = Variable(name, space, 0, qualifiers.alignment or element, function_index)
        scope.program.variables.append(variable)
        declared.append(scope.declare(name, Operand(Tag.VARIABLE, len(scope.program.variables) - 1)))
        _shape(variable, scope, qualifiers, re.findall(r"\[(.*?)\]", dimensions, re.DOTALL), initial)
    return declared


def _registers(scope: Scope, qualifiers: _Qualifiers, name: str, count: str | None) -> list[int]:
    if count and (qualifiers.lanes > 1 or name[-1].isdigit()):
        for number in range(min(literals.integer(count), 1 << 16)):
            _registers(scope, qualifiers, f"{name}{number}", None)
    elif count:
        scope.ranges[name] = literals.integer(count), qualifiers.bits
    elif qualifiers.lanes > 1:
        parts = (scope.new_register(f"{name}.{lane}", qualifiers.bits) for lane in range(qualifiers.lanes))
        return [scope.declare(name, Operand(Tag.LIST, parts=tuple(parts)))]
    else:
        return [scope.new_register(name, qualifiers.bits)]
    return []


def _shape(
    variable: Variable, scope: Scope, qualifiers: _Qualifiers, dimensions: list[str], initial: str | None
) -> None:
    sizes = [literals.integer(each) if each.strip() else 0 for each in dimensions]
    sizes += [qualifiers.lanes] * (qualifiers.lanes > 1)
    variable.dynamic = qualifiers.external and variable.space == Space.SHARED and 0 in sizes
    if qualifiers.external and variable.space != Space.SHARED:
        raise StatementError(f"the variable {variable.name}, which another module defines", unsupported=True)
    variable.size = qualifiers.bits // 8 * math.prod(sizes)
    if min(sizes, default=0) < 0 or qualifiers.bits // 8 * math.prod(filter(None, sizes)) > _LARGEST_VARIABLE:
        raise StatementError(f"{variable.name} must have from 0 to {_LARGEST_VARIABLE} bytes")
    if initial is None:
        return
    data = bytearray()
    _initialise(data, variable, scope, qualifiers, sizes, initial.strip())
    variable.initial = bytes(data)
    if variable.space not in (Space.GLOBAL, Space.CONST) or 0 < variable.size < len(data):
        raise StatementError(f"the initial value does not suit {variable.name}")
    variable.size = variable.size or len(data)


def _initialise(
    data: bytearray, variable: Variable, scope: Scope, qualifiers: _Qualifiers, sizes: list[int], text: str
) -> None:
    size = qualifiers.bits // 8
    if text.startswith("{") and text.endswith("}") and 0 < len(sizes) < 16:
        start = len(data)
        for item in split_commas(text[1:-1]):
            if len(data) > _LARGEST_VARIABLE:
                raise StatementError(f"{variable.name} must have from 0 to {_LARGEST_VARIABLE} bytes")
            _initialise(data, variable, scope, qualifiers, sizes[1:], item.strip())
        data.extend(bytes(max(0, start + size * math.prod(sizes) - len(data))))
    elif match := _ADDRESS.fullmatch(text):
        if scope.find(match[3]) is None or size > 8:
            raise StatementError(f"{excerpt(match[3])} is not declared, or is no address")
        operand = scope.operand(match[3] + (match[4] or ""), 0)
        first_byte = min(len(match[1] or "") // 2, 7)
        variable.relocations.append(Relocation(len(data), size, first_byte, operand, bool(match[2])))
        data.extend(bytes(size))
    else:
        data.extend(literals.as_bytes(literals.number(text), qualifiers.kind, size))
