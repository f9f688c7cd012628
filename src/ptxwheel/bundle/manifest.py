"""What a bundle records about each module: all that a cache hit or a launch needs, without the PTX."""

import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ptxwheel import errors
from ptxwheel.errors import ArgumentError, ArgumentTypeError, BundleError
from ptxwheel.ptx.signatures import Kind, Parameter
from ptxwheel.targets import Version

INT32 = range(-(2**31), 2**31)

# A symbol holds only the type behind each of these names. {} is the type behind int64_t.
_TYPEDEFS = {
    "int8_t": "signed char", "int16_t": "short", "int32_t": "int", "int64_t": "{}",
    "uint8_t": "unsigned char", "uint16_t": "unsigned short", "uint32_t": "unsigned",
    "uint64_t": "unsigned {}", "size_t": "unsigned long", "ptrdiff_t": "long",
    "intptr_t": "{}", "uintptr_t": "unsigned {}",
}  # fmt: skip


class Constant(NamedTuple):
    """A JIT-time constant. `choices` is None for any int32, and (0, 1) for a flag."""

    default: int
    choices: tuple[int, ...] | None = None
    used: bool = True
    """False where the module declares the constant and its PTX does not mention it."""


class Field(NamedTuple):
    """A field of a struct parameter. If it is an array, all but `shape` describe one item."""

    name: str
    type: str
    element: str | None
    """As in `SourceParameter`."""
    kind: Kind
    offset: int
    size: int
    shape: tuple[int, ...] = ()
    fields: tuple["Field", ...] = ()

    @property
    def nbytes(self) -> int:
        size = self.size
        for count in self.shape:
            size *= count
        return size


def _fields(records: Any) -> tuple[Field, ...]:
    return tuple(
        Field(name, spelling, element, kind, offset, size, tuple(shape), _fields(inside))
        for name, spelling, element, kind, offset, size, shape, inside, *_ in records or ()
    )


class SourceParameter(NamedTuple):
    """A kernel parameter as its C++ source declares it."""

    name: str
    """Empty where the source gives none."""
    type: str
    """With typedefs resolved, such as "const float*"."""
    element: str | None = None
    """For a pointer to numbers, their type as NumPy names it, such as "float32" or "bfloat16".

    A vector such as `float4` counts as its members. It is None for a value, and for a pointer to `void`,
    `char` or a struct, which may stand for anything.
    """
    fields: tuple[Field, ...] = ()
    """For a struct, all of its fields in order, or none where the build could not account for every byte."""


class FunctionInfo(NamedTuple):
    """One kernel. The figures are the assembler's, with default constants; shared memory is static only.

    They are None where the build did not measure them.
    """

    symbol: str
    parameters: tuple[Parameter, ...]
    registers: int | None = 0
    spill_bytes: int | None = 0
    shared_bytes: int | None = 0
    source_parameters: tuple[SourceParameter, ...] = ()
    """One for each of `parameters`. Empty for a `.ptx` source, and in bundles that ptxwheel 0.1.0 wrote."""
    source_name: str = ""
    """The C++ name, such as "gemm<__half, 128>", of a kernel that `instantiate` gave a short name."""
    workgroup: tuple[int, int, int] = (0, 0, 0)
    """A shader's invocations on each axis. Zeros for PTX, whose block is chosen at each launch."""

    def declaration(self, name: str) -> str:
        """Such as "saxpy(int n, const float* x)". Where the source's types are unknown, it has the PTX's."""
        declared = [f"{p.type} {p.name}".strip() for p in self.source_parameters] or [
            f"{p.kind}[{p.size} bytes]" for p in self.parameters
        ]
        return f"{self.source_name or name}({', '.join(declared)})"

    @classmethod
    def from_json(cls, record: list[Any]) -> "FunctionInfo":
        symbol, parameters, *rest = record[: len(cls._fields)]
        info = cls(symbol, tuple(Parameter(*item[:4]) for item in parameters), *rest)
        return info._replace(
            source_parameters=tuple(
                SourceParameter(item[0], item[1], item[2], _fields(item[3:] and item[3]))
                for item in info.source_parameters or ()
            ),
            workgroup=(info.workgroup[0], info.workgroup[1], info.workgroup[2]),
        )


class ModuleInfo(NamedTuple):
    """One module on one target. For a shader, `digest`, `ptx_version` and `ptx_bytes` describe its SPIR-V."""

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
    """The target that the functions' registers and spills were measured for, or empty."""
    int64_type: str = "long long"
    """What `int64_t` stood for in the source. It was always `long long` in release 0.1.0."""
    constant_ids: Mapping[str, int] = {}
    """The SpecId of each specialization constant that a shader uses."""
    capabilities: tuple[int, ...] = ()
    """A shader's OpCapability numbers."""

    def resolve(self, constants: Mapping[str, object]) -> dict[str, int]:
        """Check `constants`, fill in the defaults, and drop those that the PTX does not use."""
        return {name: value for name, value in self.complete(constants).items() if self.constants[name].used}

    def complete(self, constants: Mapping[str, object]) -> dict[str, int]:
        """Check `constants`, and fill in the defaults."""
        given = {name: self._checked(name, value) for name, value in constants.items()}
        return {name: given.get(name, constant.default) for name, constant in sorted(self.constants.items())}

    def function(self, name: str) -> FunctionInfo:
        """Find a kernel by source name, however spaced, or by symbol.

        Namespaces, template arguments and parameter types may be left out where one kernel remains.
        """
        if name in self.functions:
            return self.functions[name]
        if not isinstance(name, str):
            raise ArgumentTypeError(f"A kernel's name is a str, not {name!r}.")
        matches = [key for key, info in self.functions.items() if name == info.symbol] or self._named(name)
        if len(matches) == 1:
            return self.functions[matches[0]]
        problem = "several kernels" if matches else "no kernel"
        others = errors.choices(name, matches or self.functions)
        raise ArgumentError(f"Module {self.name!r} has {problem} named {name!r}. {others}")

    def check_assembler_options(self) -> None:
        """Release 0.1.0 built wheels with any option, so a loader checks them before it uses a cache."""
        if not self.assembler_options:
            return
        from ptxwheel.bundle.assembler_options import first_unknown_option

        if (option := first_unknown_option(self.assembler_options)) is not None:
            raise BundleError(
                f"Module {self.name!r} was built with the assembler option {option}, which ptxwheel does not "
                "pass on. Its author must remove it from `options` in kernel.toml and build the wheel again, "
                "unless a later ptxwheel knows it."
            )

    def _named(self, name: str) -> list[str]:
        wanted = _canonical(re.sub(r"\b(?:std::)?(\w+_t)\b", self._type_behind, name))
        spelt = {key: _canonical(info.source_name or key) for key, info in self.functions.items()}
        return [key for key, full in spelt.items() if wanted == full] or [
            key for key, full in spelt.items() if wanted in _abbreviations(full)
        ]

    def _type_behind(self, typedef: re.Match[str]) -> str:
        return _TYPEDEFS[typedef[1]].format(self.int64_type) if typedef[1] in _TYPEDEFS else typedef[0]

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
            functions={name: FunctionInfo.from_json(item) for name, item in record["functions"].items()},
            ptx_bytes=record["ptx_bytes"],
            measured_on=record["measured_on"],
            int64_type=record.get("int64_type") or "long long",
            constant_ids=record.get("constant_ids") or {},
            capabilities=tuple(record.get("capabilities") or ()),
        )


def _canonical(name: str) -> str:
    """One spelling for the several that C++ and CUDA allow."""
    name = re.sub(r"\b(?:__|nv_)(half2?)\b", r"\1", name)
    name = re.sub(r"\b__(nv_bfloat162?)\b", r"\1", name)
    name = re.sub(r"\bunsigned int\b", "unsigned", name)
    name = re.sub(r"\b(\d+)[uUlL]+\b", r"\1", name)
    return "".join(name.split()).removeprefix("::")


def _abbreviations(full: str) -> set[str]:
    """`a::k<int>(float*)` is also `a::k<int>`, `a::k`, `k<int>(float*)`, `k<int>` and `k`."""
    bare = re.split(r"[<(]", full)[0]
    endings = {"", full[len(bare) :], re.sub(r"\([^()]*\)$", "", full[len(bare) :])}
    scopes = bare.split("::")
    return {"::".join(scopes[start:]) + ending for start in range(len(scopes)) for ending in endings}
