"""What a bundle records about each module: all that a cache hit or a launch needs, without the PTX."""

import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ptxwheel.bundle.signature import Parameter
from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.targets import Version

INT32 = range(-(2**31), 2**31)

PLACEHOLDER = r"PTXWHEEL_CONSTANT_(\w+)"
"""How a JIT-time constant appears in shipped PTX."""

# As NVRTC defines them. A symbol holds only the type behind the name.
_FIXED_WIDTH = {
    "int8_t": "signed char", "int16_t": "short", "int32_t": "int", "int64_t": "long long",
    "uint8_t": "unsigned char", "uint16_t": "unsigned short", "uint32_t": "unsigned",
    "uint64_t": "unsigned long long", "size_t": "unsigned long",
}  # fmt: skip


class Constant(NamedTuple):
    """A JIT-time constant. `choices` is None for any int32, and (0, 1) for a flag."""

    default: int
    choices: tuple[int, ...] | None = None
    used: bool = True
    """False where the module declares the constant and its PTX does not mention it."""


class FunctionInfo(NamedTuple):
    """One kernel. The figures are the assembler's, with default constants; shared memory is static only."""

    symbol: str
    parameters: tuple[Parameter, ...]
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0


class ModuleInfo(NamedTuple):
    """One module on one target."""

    name: str
    digest: str
    """SHA-256 of the PTX, with its `.version` and `.target`, before constants are put in."""
    ptx_version: Version
    whole_program: bool = False
    """True if linking would slow the module down, so that only `ptxas` or the driver should assemble it."""
    assembler_options: tuple[str, ...] = ()
    """Options as `ptxas` spells them."""
    constants: Mapping[str, Constant] = {}
    exports: Mapping[str, int] = {}
    functions: Mapping[str, FunctionInfo] = {}
    """By source name."""
    ptx_bytes: int = 0
    measured_on: str = ""
    """The target that the functions' registers and spills were measured for."""

    def resolve(self, constants: Mapping[str, object]) -> dict[str, int]:
        """Check `constants`, fill in the defaults, and drop those that the PTX does not use."""
        given = {name: self._checked(name, value) for name, value in constants.items()}
        return {
            name: given.get(name, constant.default)
            for name, constant in sorted(self.constants.items())
            if constant.used
        }

    def function(self, name: str) -> FunctionInfo:
        """Find a kernel by source name, however spaced, or by symbol.

        Namespaces, template arguments and parameter types may be left out where one kernel remains.
        """
        if name in self.functions:
            return self.functions[name]
        if not isinstance(name, str):
            raise ArgumentTypeError(f"A kernel's name is a str, not {name!r}.")
        wanted = _canonical(name)
        matches = [
            key for key, info in self.functions.items() if name == info.symbol or wanted == _canonical(key)
        ] or [key for key in self.functions if wanted in _abbreviations(key)]
        if len(matches) == 1:
            return self.functions[matches[0]]
        problem = "several kernels" if matches else "no kernel"
        choices = ", ".join(map(repr, matches or self.functions))
        raise ArgumentError(f"Module {self.name!r} has {problem} named {name!r}. Choose from: {choices}.")

    def _checked(self, name: str, value: Any) -> int:
        where = f"Constant {name} of module {self.name!r}"
        if name not in self.constants:
            known = ", ".join(self.constants) or "none"
            raise ArgumentError(f"Module {self.name!r} has no constant {name!r}. Its constants: {known}.")
        # NumPy's booleans, unlike its integers, have no __index__.
        is_numpy_bool = getattr(value, "shape", None) == () and getattr(value, "dtype", None) == "bool"
        try:
            number = int(value if is_numpy_bool else operator.index(value))
        except TypeError:
            raise ArgumentTypeError(f"{where} takes an int or a bool, not {value!r}.") from None
        choices = self.constants[name].choices
        if choices is not None and number not in choices:
            raise ArgumentError(f"{where} must be one of {', '.join(map(str, choices))}, not {number}.")
        if number not in INT32:
            raise ArgumentError(f"{where} must fit in a signed 32-bit integer, and {number} does not.")
        return number

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "ModuleInfo":
        """The inverse of `to_json`. Keys and trailing items that a later release adds are ignored."""
        major, minor = record["ptx_version"]
        return cls(
            name=record["name"],
            digest=record["digest"],
            ptx_version=(major, minor),
            whole_program=record["whole_program"],
            assembler_options=tuple(record["assembler_options"]),
            constants={
                name: Constant(default, None if choices is None else tuple(choices), used)
                for name, (default, choices, used, *_) in record["constants"].items()
            },
            exports=dict(record["exports"]),
            functions={
                name: FunctionInfo(symbol, tuple(Parameter(*item[:4]) for item in parameters), *figures[:3])
                for name, (symbol, parameters, *figures) in record["functions"].items()
            },
            ptx_bytes=record["ptx_bytes"],
            measured_on=record["measured_on"],
        )


def put_constants(ptx: str, values: Mapping[str, int]) -> str:
    """Replace each placeholder by its value."""
    return re.sub(PLACEHOLDER, lambda match: str(values[match[1]]), ptx)


def _canonical(name: str) -> str:
    """One spelling for the several that C++ and CUDA allow."""
    name = re.sub(r"\b(?:__half|nv_half)\b", "half", name)
    name = re.sub(r"\b__nv_bfloat16\b", "nv_bfloat16", name)
    name = re.sub(r"\b(?:std::)?(\w+_t)\b", lambda match: _FIXED_WIDTH.get(match[1], match[0]), name)
    name = re.sub(r"\bunsigned int\b", "unsigned", name)
    name = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name)
    return "".join(name.split()).removeprefix("::")


def _abbreviations(name: str) -> set[str]:
    """`a::k<int>(float*)` is also `a::k<int>`, `a::k`, `k<int>(float*)`, `k<int>` and `k`."""
    full = _canonical(name)
    bare = re.split(r"[<(]", full)[0]
    endings = {"", full[len(bare) :], re.sub(r"\([^()]*\)$", "", full[len(bare) :])}
    scopes = bare.split("::")
    return {"::".join(scopes[start:]) + ending for start in range(len(scopes)) for ending in endings}
