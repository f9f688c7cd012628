"""Gives declared registers their numbers, and variables their sizes and initial bytes."""

import math
import struct

from ptxwheel.cpu.decoder.program import Operand, Relocation, Space, StatementError, Tag, Variable
from ptxwheel.cpu.decoder.scope import Scope
from ptxwheel.ptx import operands as syntax
from ptxwheel.ptx.declarations import Declaration, Declarator

_SPACES = {".global": Space.GLOBAL, ".shared": Space.SHARED, ".const": Space.CONST, ".local": Space.LOCAL}
_BITS = {
    ".pred": 1, ".bf16": 16, ".f16x2": 32, ".bf16x2": 32,
    **{f".{letter}{bits}": bits for letter in "bsuf" for bits in (8, 16, 32, 64, 128)},
}  # fmt: skip
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_LARGEST_VARIABLE, _LARGEST_ALIGNMENT = 1 << 30, 1 << 20


def declare(
    declaration: Declaration, scope: Scope, function_index: int, parameter_space: Space = Space.LOCAL
) -> list[int]:
    """Declare the names of one statement, and return their operands.

    If it is unsupported, so is each use of those names, and nothing else.
    """
    variables = scope.program.variables
    before = len(variables)
    try:
        return _declare(declaration, scope, function_index, parameter_space)
    except StatementError as error:
        if not error.unsupported:
            raise
        for variable in variables[before:]:
            variable.relocations.clear()
        scope.known.clear()
        for each in declaration.declarators:
            scope.refused[each.name + "<>" * bool(each.range_size)] = str(error)
        return []


def _declare(
    declaration: Declaration, scope: Scope, function_index: int, parameter_space: Space
) -> list[int]:
    if declaration.type not in _BITS or declaration.space == ".tex":
        raise StatementError(f"the declaration of {declaration.space} {declaration.type}", unsupported=True)
    if declaration.alignment > _LARGEST_ALIGNMENT:
        raise StatementError(f"an alignment above {_LARGEST_ALIGNMENT}", unsupported=True)
    declared = []
    for declarator in declaration.declarators:
        scope.known.clear()  # the name may hide one that has been used
        if declaration.space == ".reg":
            declared += _registers(scope, declaration, declarator.name, declarator.range_size)
            continue
        if declarator.range_size or declaration.type == ".pred":
            raise StatementError(f"the declaration of {declarator.name}", unsupported=True)
        space = _SPACES.get(declaration.space, parameter_space)
        if space == Space.LOCAL and function_index < 0:
            raise StatementError("local variables outside a function", unsupported=True)
        alignment = declaration.alignment or _BITS[declaration.type] // 8 * declaration.lanes
        variable = Variable(declarator.name, space, 0, alignment, function_index)
        scope.program.variables.append(variable)
        declared.append(scope.declare(variable.name, Operand(Tag.VARIABLE, len(scope.program.variables) - 1)))
        _shape(variable, scope, declaration, declarator)
    return declared


def _registers(scope: Scope, declaration: Declaration, name: str, count: int | None) -> list[int]:
    bits, lanes = _BITS[declaration.type], declaration.lanes
    if count is not None and lanes > 1:
        for number in range(min(count, 1 << 16)):
            _registers(scope, declaration, f"{name}{number}", None)
    elif count is not None:
        scope.ranges[name] = count, bits
    elif lanes > 1:
        parts = (scope.new_register(f"{name}.{lane}", bits) for lane in range(lanes))
        return [scope.declare(name, Operand(Tag.LIST, parts=tuple(parts)))]
    else:
        return [scope.new_register(name, bits)]
    return []


def _shape(variable: Variable, scope: Scope, declaration: Declaration, declarator: Declarator) -> None:
    sizes = [*declarator.dimensions, *[declaration.lanes] * (declaration.lanes > 1)]
    is_external, element = declaration.linkage == ".extern", _BITS[declaration.type] // 8
    variable.dynamic = is_external and variable.space == Space.SHARED and 0 in sizes
    if is_external and variable.space != Space.SHARED:
        raise StatementError(f"the variable {variable.name}, which another module defines", unsupported=True)
    variable.size = element * math.prod(sizes)
    if min(sizes, default=0) < 0 or element * math.prod(filter(None, sizes)) > _LARGEST_VARIABLE:
        raise StatementError(f"{variable.name} must have from 0 to {_LARGEST_VARIABLE} bytes")
    if not declarator.initial:
        return
    data = bytearray()
    _initialise(data, variable, scope, declaration.type, sizes, syntax.parse_operand(declarator.initial))
    variable.initial = bytes(data)
    if variable.space not in (Space.GLOBAL, Space.CONST) or 0 < variable.size < len(data):
        raise StatementError(f"the initial value does not suit {variable.name}")
    variable.size = variable.size or len(data)


def _initialise(
    data: bytearray, variable: Variable, scope: Scope, type_name: str, sizes: list[int], value: syntax.Operand
) -> None:
    size = _BITS[type_name] // 8
    if isinstance(value, syntax.Group) and sizes:
        start = len(data)
        for part in value.parts:
            if len(data) > _LARGEST_VARIABLE:
                raise StatementError(f"{variable.name} must have from 0 to {_LARGEST_VARIABLE} bytes")
            _initialise(data, variable, scope, type_name, sizes[1:], part)
        data.extend(bytes(max(0, start + size * math.prod(sizes) - len(data))))
    elif isinstance(value, int | syntax.Float):
        data.extend(_as_bytes(value, type_name, size))
    else:
        variable.relocations.append(_relocation(len(data), size, scope, value))
        data.extend(bytes(size))


def _relocation(offset: int, size: int, scope: Scope, value: syntax.Operand) -> Relocation:
    first_byte, is_generic = 0, False
    if isinstance(value, syntax.Applied) and isinstance(value.function, int):
        first_byte, value = max((value.function % 2**64).bit_length() - 1, 0) // 8, value.argument
    if isinstance(value, syntax.Applied) and isinstance(value.argument, syntax.Symbol):
        is_generic, value = True, value.argument._replace(offset=value.offset or value.argument.offset)
    if not isinstance(value, syntax.Symbol) or scope.find(value.name) is None or size > 8:
        raise StatementError("an initial value is not declared, or is no address")
    return Relocation(offset, size, first_byte, scope.resolve(value, 0), is_generic)


def _as_bytes(literal: int | syntax.Float, type_name: str, size: int) -> bytes:
    value: float
    if isinstance(literal, syntax.Float):
        bits = literal.bits.to_bytes(literal.size, "little")
        if literal.size == size:
            return bits
        (value,) = struct.unpack(_FLOAT_FORMATS[literal.size], bits)
    elif type_name in (".f16", ".f32", ".f64"):
        value = literal
    else:
        return (literal % (1 << 8 * size)).to_bytes(size, "little")
    try:
        return struct.pack(_FLOAT_FORMATS[size], value)
    except (KeyError, OverflowError):
        raise StatementError(f"{value} does not fit in {size} bytes") from None
