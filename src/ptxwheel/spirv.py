"""The one SPIR-V parser: a module's entry points, parameters, specialization constants and workgroup memory.

`SpirvModule` reads only the declarations, which end where the first function begins.
"""

import contextlib
import operator
import struct
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

from ptxwheel.errors import ArgumentError, BundleError

_MAGIC = 0x07230203
_HEADER_WORDS = 5
_ADDRESS_BYTES = 8


class Op(IntEnum):
    Undef = 1
    Name = 5
    MemberName = 6
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeMatrix = 24
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantComposite = 44
    ConstantNull = 46
    SpecConstantTrue = 48
    SpecConstantFalse = 49
    SpecConstant = 50
    SpecConstantComposite = 51
    SpecConstantOp = 52
    Function = 54
    FunctionParameter = 55
    FunctionEnd = 56
    FunctionCall = 57
    Variable = 59
    Load = 61
    Store = 62
    Decorate = 71
    MemberDecorate = 72
    CompositeExtract = 81


class _Decoration(IntEnum):
    SpecId = 1
    RowMajor = 4
    ArrayStride = 6
    MatrixStride = 7
    BuiltIn = 11
    Offset = 35


_STAGES = {0: "vertex", 1: "hull", 2: "domain", 3: "geometry", 4: "fragment", 5: "compute", 6: "OpenCL"}
_LOCAL_SIZE, _WORKGROUP_SIZE = 17, 25  # an execution mode, and a built-in that overrides it
_WORKGROUP, _PUSH_CONSTANT = 4, 9  # storage classes
_BOUND_BY_DESCRIPTORS = (0, 2, 12)  # UniformConstant, Uniform and StorageBuffer

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_FLOATS = {
    (16,): ("half", "float16"), (32,): ("float", "float32"), (64,): ("double", "float64"),
    (16, 0): ("BFloat16", "bfloat16"),
    (8, 4214): ("FloatE4M3", "float8_e4m3fn"), (8, 4215): ("FloatE5M2", "float8_e5m2"),
}  # fmt: skip
_LAYOUT_SUFFIXES = ("_c", "_natural", "_std430", "_std140")  # Slang's, on the name of a struct


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# What OpSpecConstantOp may compute, by opcode.
_ON_SIGNED: dict[int, Callable[..., int]] = {
    114: int, 126: operator.neg, 135: _quotient, 138: lambda a, b: a - b * _quotient(a, b), 139: operator.mod,
    173: operator.gt, 175: operator.ge, 177: operator.lt, 179: operator.le, 195: operator.rshift,
}  # fmt: skip
_ON_UNSIGNED: dict[int, Callable[..., int]] = {
    113: int, 124: int, 128: operator.add, 130: operator.sub, 132: operator.mul, 134: operator.floordiv,
    137: operator.mod, 164: operator.eq, 165: operator.ne, 166: operator.or_, 167: operator.and_,
    168: operator.not_, 169: lambda condition, a, b: a if condition else b, 170: operator.eq,
    171: operator.ne, 172: operator.gt, 174: operator.ge, 176: operator.lt, 178: operator.le,
    194: operator.rshift, 196: lambda a, b: a << min(b, 64), 197: operator.or_, 198: operator.xor,
    199: operator.and_, 200: operator.invert,
}  # fmt: skip


class SpecConstant(NamedTuple):
    name: str
    """Such as "constant_7", after its id, in a module whose names were stripped."""
    id: int
    type: str
    """As C spells it, such as "unsigned int"."""
    default: int
    """Its low 32 bits, as a signed integer."""


class PushConstant(NamedTuple):
    """A member of an entry point's push-constant block: in Slang, one of its `uniform` parameters."""

    kind: Literal["integer", "float", "struct"]
    size: int
    alignment: int
    offset: int
    name: str
    type: str
    element: str | None
    """For a pointer to numbers, their type as NumPy names it."""
    shape: tuple[int, ...] = ()
    """Of an array. `size` is then that of all its items, and the rest describes one."""
    fields: tuple["PushConstant", ...] = ()
    """Of a vector, or of a struct whose names were not stripped."""


class EntryPoint(NamedTuple):
    name: str
    stage: str
    workgroup: tuple[int, int, int] | None
    """None unless it is fixed when the module is compiled."""
    push_constants: tuple[PushConstant, ...]
    block: int
    """The id of the variable that holds them, or 0."""
    descriptors: tuple[str, ...]
    """The names of the resources that it needs bound."""


class _Definition(NamedTuple):
    """A type, a constant or a variable."""

    op: int
    type: int
    """0 for a type."""
    operands: tuple[int, ...]


class _Extent(NamedTuple):
    size: int
    alignment: int


class SpirvModule:
    """Raises BundleError for bytes that are not SPIR-V."""

    def __init__(self, code: bytes) -> None:
        self._names: dict[tuple[int, ...], str] = {}  # by id, or by id and member
        self._decorations: dict[tuple[int, ...], int] = {}  # by the same, and then the decoration
        self._definitions: dict[int, _Definition] = {}
        self._local_sizes: dict[int, tuple[int, ...]] = {}
        self._entries: list[tuple[str, int, int, tuple[int, ...]]] = []
        self.capabilities: tuple[int, ...] = ()
        with errors_as_malformed():
            for op, operands in instructions(code):
                if op == Op.Function:
                    break
                self._declare(op, operands)
            self.version = code[6], code[5]
            self.constants = tuple(self._spec_constants())
            self.entry_points = tuple(self._entry_point(*entry) for entry in self._entries)

    def workgroup_bytes(self, constants: Mapping[str, int] | None = None, entry: str | None = None) -> int:
        """The workgroup (shared) memory that `entry` needs, or else the most that any entry point does.

        Constants that are not given have the shader's defaults. Variables are laid out in their order by the
        rules for storage buffers, which is the most that Vulkan lets a driver count against its limit.
        """
        values = constants or {}
        given = {each.id: values[each.name] for each in self.constants if each.name in values}
        needs = []
        with errors_as_malformed():
            for name, _, _, interface in self._entries:
                if entry in (None, name):
                    size = 0
                    for variable in self._variables(interface, _WORKGROUP):
                        extent = self._in_workgroup(self._pointee(variable), given)
                        size = _round_up(size, extent.alignment) + extent.size
                    needs.append(size)
        if not needs:
            raise ArgumentError(f"The shader has no entry point {entry!r}.")
        return max(needs)

    def _declare(self, op: int, operands: tuple[int, ...]) -> None:
        if op == Op.Capability:
            self.capabilities = tuple(sorted({*self.capabilities, operands[0]}))
        elif op in (Op.Name, Op.MemberName):
            count = 1 if op == Op.Name else 2
            self._names[operands[:count]] = _string(operands[count:])[0]
        elif op in (Op.Decorate, Op.MemberDecorate):
            count = 2 if op == Op.Decorate else 3
            self._decorations[operands[:count]] = operands[count] if len(operands) > count else 1
        elif op == Op.EntryPoint:
            name, interface = _string(operands[2:])
            self._entries.append((name, operands[0], operands[1], interface))
        elif op == Op.ExecutionMode and operands[1] == _LOCAL_SIZE:
            self._local_sizes[operands[0]] = operands[2:]
        elif Op.TypeVoid <= op <= Op.TypePointer:
            self._definitions[operands[0]] = _Definition(op, 0, operands[1:])
        elif Op.ConstantTrue <= op <= Op.SpecConstantOp or op in (Op.Variable, Op.Undef):
            self._definitions[operands[1]] = _Definition(op, operands[0], operands[2:])

    def _spec_constants(self) -> Iterator[SpecConstant]:
        for result, definition in self._definitions.items():
            if (number := self._decorations.get((result, _Decoration.SpecId))) is not None:
                name = self._names.get((result,)) or f"constant_{number}"
                default = _signed(self._value(result, {}), 32)
                yield SpecConstant(name, number, self._spelling(definition.type), default)

    def _entry_point(self, name: str, model: int, function: int, interface: tuple[int, ...]) -> EntryPoint:
        blocks = list(self._variables(interface, _PUSH_CONSTANT))
        if len(blocks) > 1:
            raise BundleError(
                f"The entry point {name} has {len(blocks)} blocks of push constants, and Vulkan allows one. "
                "Make them all `uniform` parameters of the entry point."
            )
        descriptors = tuple(
            self._names.get((variable,)) or self._names.get((self._pointee(variable),)) or f"%{variable}"
            for variable in self._variables(interface, *_BOUND_BY_DESCRIPTORS)
        )
        members = tuple(self._members(self._pointee(blocks[0]))) if blocks else ()
        stage, block = _STAGES.get(model, "non-compute"), blocks[0] if blocks else 0
        return EntryPoint(name, stage, self._workgroup(function), members, block, descriptors)

    def _workgroup(self, function: int) -> tuple[int, int, int] | None:
        sizes = self._local_sizes.get(function)
        for result, (op, _, parts) in self._definitions.items():
            if op != Op.Variable and self._decorations.get((result, _Decoration.BuiltIn)) == _WORKGROUP_SIZE:
                sizes = tuple(self._value(part, {}) for part in parts) if op == Op.ConstantComposite else None
        return (sizes[0], sizes[1], sizes[2]) if sizes else None

    def _variables(self, interface: tuple[int, ...], *storage_classes: int) -> Iterator[int]:
        """Before SPIR-V 1.4 an entry point lists only its inputs and outputs, so all others count as used."""
        for result, (op, _, operands) in self._definitions.items():
            is_used = result in interface or self.version < (1, 4)
            if op == Op.Variable and operands[0] in storage_classes and is_used:
                yield result

    def _pointee(self, variable: int) -> int:
        return self._definitions[self._definitions[variable].type].operands[1]

    def _members(self, struct_: int) -> Iterator[PushConstant]:
        for index, member in enumerate(self._definitions[struct_].operands):
            offset, name = (
                self._decorations[struct_, index, _Decoration.Offset],
                self._names.get((struct_, index), ""),
            )
            yield self._described(member, (struct_, index))._replace(offset=offset, name=name)

    def _described(self, type_: int, member: tuple[int, int]) -> PushConstant:
        op, _, operands = self._definitions[type_]
        element = self._element(operands[1]) if op == Op.TypePointer else None
        whole = PushConstant(
            "struct", *self._as_laid_out(type_, member), 0, "", self._spelling(type_), element
        )
        if op in (Op.TypeInt, Op.TypePointer):
            return whole._replace(kind="integer")
        if op == Op.TypeFloat and len(operands) == 1:
            return whole._replace(kind="float")
        if op == Op.TypeVector:
            part = self._described(operands[0], member)
            axes = enumerate("xyzw"[: operands[1]])
            return whole._replace(
                fields=tuple(part._replace(name=axis, offset=i * part.size) for i, axis in axes)
            )
        if op == Op.TypeArray:
            item, length = self._described(operands[0], member), self._length(type_, {})
            is_dense = item.size * length == whole.size
            return item._replace(size=whole.size, shape=(length, *item.shape)) if is_dense else whole
        if op != Op.TypeStruct or whole.type.startswith("_MatrixStorage"):
            return whole
        fields = tuple(self._members(type_))
        if whole.type.startswith("_Array_"):  # Slang wraps each array in a struct
            return fields[0]
        return whole._replace(fields=fields if all(field.name for field in fields) else ())

    def _as_laid_out(self, type_: int, member: tuple[int, int]) -> _Extent:
        """By the offsets and strides that the module states. A struct ends in padding, as in C."""
        op, _, operands = self._definitions[type_]
        if op == Op.TypeStruct:
            parts = [self._as_laid_out(part, (type_, index)) for index, part in enumerate(operands)]
            ends = (
                self._decorations[type_, i, _Decoration.Offset] + part.size for i, part in enumerate(parts)
            )
            alignment = max((part.alignment for part in parts), default=1)
            return _Extent(_round_up(max(ends, default=0), alignment), alignment)
        if op not in (Op.TypeArray, Op.TypeMatrix, Op.TypeVector):
            return _Extent(self._scalar_bytes(type_), self._scalar_bytes(type_))
        part, count = self._as_laid_out(operands[0], member), operands[1]
        stride = part.size
        if op == Op.TypeArray:
            count, stride = self._length(type_, {}), self._decorations[type_, _Decoration.ArrayStride]
        elif op == Op.TypeMatrix:
            stride = self._decorations[*member, _Decoration.MatrixStride]
            if (*member, _Decoration.RowMajor) in self._decorations:
                count = self._definitions[operands[0]].operands[1]
        return _Extent(count * stride, part.alignment)

    def _in_workgroup(self, type_: int, given: Mapping[int, int]) -> _Extent:
        op, _, operands = self._definitions[type_]
        if op == Op.TypeStruct:
            size, alignment = 0, 1
            for part in (self._in_workgroup(each, given) for each in operands):
                size, alignment = _round_up(size, part.alignment) + part.size, max(alignment, part.alignment)
            return _Extent(_round_up(size, alignment), alignment)
        if op not in (Op.TypeArray, Op.TypeMatrix, Op.TypeVector):
            return _Extent(self._scalar_bytes(type_), self._scalar_bytes(type_))
        part = self._in_workgroup(operands[0], given)
        count = self._length(type_, given) if op == Op.TypeArray else operands[1]
        if op == Op.TypeVector:
            return _Extent(count * part.size, _round_up(count, 2) * part.size)
        return _Extent(count * _round_up(part.size, part.alignment), part.alignment)

    def _scalar_bytes(self, type_: int) -> int:
        op, _, operands = self._definitions[type_]
        if op in (Op.TypeInt, Op.TypeFloat):
            return operands[0] // 8
        return {Op.TypeBool.value: 4, Op.TypePointer.value: _ADDRESS_BYTES}[op]

    def _length(self, array: int, given: Mapping[int, int]) -> int:
        constant = self._definitions[array].operands[1]
        try:
            length = _signed(self._value(constant, given), self._bits(constant))
        except ZeroDivisionError:
            raise ArgumentError("With these constants, the length of an array divides by zero.") from None
        if length < 1:
            raise ArgumentError(f"With these constants, an array has {length} elements. It needs at least 1.")
        return length

    def _bits(self, constant: int) -> int:
        return 8 * self._scalar_bytes(self._definitions[constant].type)

    def _value(self, constant: int, given: Mapping[int, int]) -> int:
        """The bits of a scalar constant, as an unsigned integer. `given` holds values by SpecId."""
        op, _, operands = self._definitions[constant]
        value = given.get(self._decorations.get((constant, _Decoration.SpecId), -1))
        if op in (Op.ConstantTrue, Op.ConstantFalse, Op.SpecConstantTrue, Op.SpecConstantFalse):
            return int(op in (Op.ConstantTrue, Op.SpecConstantTrue) if value is None else value != 0)
        if op == Op.SpecConstantOp:
            value = self._computed(operands[0], operands[1:], given)
        elif value is None:
            value = sum(word << 32 * place for place, word in enumerate(operands))
        return value & (1 << self._bits(constant)) - 1

    def _computed(self, op: int, operands: tuple[int, ...], given: Mapping[int, int]) -> int:
        if op == Op.CompositeExtract:
            part, *indices = operands
            for index in indices:
                if self._definitions[part].op not in (Op.ConstantComposite, Op.SpecConstantComposite):
                    raise ValueError("the length of an array is computed from whole vectors")
                part = self._definitions[part].operands[index]
            return self._value(part, given)
        if op in _ON_SIGNED:
            return _ON_SIGNED[op](*(_signed(self._value(each, given), self._bits(each)) for each in operands))
        return _ON_UNSIGNED[op](*(self._value(each, given) for each in operands))

    def _spelling(self, type_: int) -> str:
        """Integers are spelt as in C, which is what the checks of a launch's arguments know."""
        op, _, operands = self._definitions[type_]
        if op == Op.TypeInt:
            return ("unsigned " if not operands[1] else "signed " * (operands[0] == 8)) + _INTEGERS[
                operands[0]
            ]
        if op == Op.TypeFloat:
            return _FLOATS[operands][0]
        if op == Op.TypePointer:
            return f"{self._spelling(operands[1])}*"
        if op in (Op.TypeVector, Op.TypeMatrix):
            part = self._spelling(operands[0]).replace("unsigned ", "u").removeprefix("signed ")
            return f"{part}{'x' * (op == Op.TypeMatrix)}{operands[1]}"
        if op in (Op.TypeArray, Op.TypeRuntimeArray):
            return f"{self._spelling(operands[0])}[]"
        if op == Op.TypeStruct:
            name = self._names.get((type_,), "struct")
            return next((name.removesuffix(end) for end in _LAYOUT_SUFFIXES if name.endswith(end)), name)
        return "bool" if op == Op.TypeBool else "void"

    def _element(self, type_: int) -> str | None:
        """GLSL points to a block whose one member is an array with no length."""
        op, _, operands = self._definitions[type_]
        if op == Op.TypeInt and operands != (8, 1):  # a signed byte may be a bool
            return f"{'' if operands[1] else 'u'}int{operands[0]}"
        if op == Op.TypeFloat:
            return _FLOATS[operands][1]
        is_buffer = op == Op.TypeStruct and [self._definitions[m].op for m in operands] == [
            Op.TypeRuntimeArray
        ]
        has_parts = op in (Op.TypeVector, Op.TypeMatrix, Op.TypeArray, Op.TypeRuntimeArray)
        return self._element(operands[0]) if is_buffer or has_parts else None


def instructions(code: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The opcode and operands of each."""
    if len(code) < 4 * _HEADER_WORDS or code[:4] != _MAGIC.to_bytes(4, "little"):
        raise BundleError("This is not little-endian binary SPIR-V. Text must first go through spirv-as.")
    words = struct.unpack_from(f"<{len(code) // 4}I", code)
    if len(code) % 4 or words[-1] != 1 << 16 | Op.FunctionEnd:
        raise ValueError("it is cut short")
    start = _HEADER_WORDS
    while start < len(words):
        count, op = divmod(words[start], 1 << 16)
        if not 0 < count <= len(words) - start:
            raise ValueError("an instruction has the wrong length")
        yield op, words[start + 1 : start + count]
        start += count


def _string(words: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """The string at the start of `words`, and the words after it."""
    text = struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0]
    return text.decode(), words[len(text) // 4 + 1 :]


def _signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


@contextlib.contextmanager
def errors_as_malformed() -> Iterator[None]:
    try:
        yield
    except ArgumentError:
        raise
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise BundleError(
            f"The SPIR-V cannot be read ({type(error).__name__}: {error}). Check it with spirv-val."
        ) from None
