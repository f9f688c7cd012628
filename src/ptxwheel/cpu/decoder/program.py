"""A parsed module. The numbers in the enumerations are those of core/module/image.hpp."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ptxwheel.errors import AssemblyError, UnsupportedError

REFUSED = "unsupported"
"""The core knows no such opcode, and so refuses the kernels that reach one."""


class Space(IntEnum):
    GLOBAL = 1
    SHARED = 2
    CONST = 3
    LOCAL = 4  # a device function's parameters, and those of its calls, are local too
    PARAM = 5


class Tag(IntEnum):
    REGISTER = 0  # extra is 1 for a negated predicate
    INTEGER = 1
    FLOAT32 = 2  # as bits
    FLOAT64 = 3
    VARIABLE = 4  # extra is an offset
    FUNCTION = 5
    LABEL = 6
    SPECIAL = 7  # value is the name's place among the strings
    SINK = 8
    LIST = 9
    ADDRESS = 10  # the first part is the base, and extra is an offset
    PAIR = 11


class Operand(NamedTuple):
    tag: Tag
    value: int = 0
    extra: int = 0
    parts: tuple[int, ...] = ()


class Relocation(NamedTuple):
    """An address in a variable's initial value: `size` bytes of it, from its byte `first_byte` on."""

    offset: int
    size: int
    first_byte: int
    operand: int
    generic: bool


@dataclass
class Variable:
    name: str
    space: Space
    size: int
    alignment: int
    function: int = -1
    dynamic: bool = False
    initial: bytes = b""
    relocations: list[Relocation] = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_kernel: bool
    defined: bool = False
    parameters: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    """Both are operands: variables or registers."""
    register_bits: list[int] = field(default_factory=list)
    count: int = 0
    code: list[int] = field(default_factory=list)
    """For each instruction: its opcode among the strings, line, guard or -1, operand count and operands."""
    most_threads: int = 0
    required_block: tuple[int, ...] = (0, 0, 0)
    required_cluster: tuple[int, ...] = (0, 0, 0)


@dataclass
class Program:
    target: str = ""
    strings: dict[str, int] = field(default_factory=dict)
    operands: list[Operand] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    source_lines: bytes = b""
    """An encoded `SourceLines`."""
    refusals: dict[int, str] = field(default_factory=dict)
    """By line, what an instruction named REFUSED stands for."""

    def string(self, text: str) -> int:
        return self.strings.setdefault(text, len(self.strings))

    def add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1


class StatementError(Exception):
    """What is wrong with a statement. The parser adds the line."""

    def __init__(self, problem: str, *, unsupported: bool = False) -> None:
        super().__init__(problem)
        self.unsupported = unsupported

    def at(self, line: int) -> AssemblyError | UnsupportedError:
        if self.unsupported:
            return UnsupportedError(
                f"PTX line {line}: the CPU device does not support {self}. Run it on a GPU."
            )
        return AssemblyError(f"PTX line {line}: {self}. Check the text with ptxas.")
