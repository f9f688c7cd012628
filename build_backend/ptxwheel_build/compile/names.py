"""Gives kernels and their parameters the names and types that the C++ source gave them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from ptxwheel.bundle.manifest import SourceParameter
from ptxwheel_build.compile.cpp_parser import Declaration, type_shape
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE
from ptxwheel_build.errors import BuildError

LOCAL_SUFFIX = "$file"
"""With a number, it tells apart the static symbols of two files in one module."""

_VECTOR = r"[1-4](?:_(?:16|32)a)?"
_ELEMENTS = {
    "bool": "bool",
    "float16": r"__half2?(?:_raw)?|(?:cutlass::half_t|c10::Half)|_Float16",
    "bfloat16": r"__nv_bfloat162?(?:_raw)?|cutlass::bfloat16_t|c10::BFloat16",
    "float32": rf"float(?:{_VECTOR})?|cutlass::tfloat32_t",
    "float64": rf"double(?:{_VECTOR})?",
    "float8_e4m3fn": r"__nv_fp8(?:x[24])?_e4m3|cutlass::float_e4m3_t|c10::Float8_e4m3fn",
    "float8_e5m2": r"__nv_fp8(?:x[24])?_e5m2|cutlass::float_e5m2_t|c10::Float8_e5m2",
    "complex64": r"[\w:]+::complex<float>",
    "complex128": r"[\w:]+::complex<double>",
    "int8": rf"signed char|char{_VECTOR}",
    "uint8": rf"unsigned char|uchar{_VECTOR}",
    "int16": rf"short(?:{_VECTOR})?",
    "uint16": rf"unsigned short|ushort{_VECTOR}",
    "int32": rf"int(?:{_VECTOR})?",
    "uint32": rf"unsigned int|uint{_VECTOR}",
    "int64": rf"long(?: long)?|(?:long)?long{_VECTOR}",
    "uint64": rf"unsigned long(?: long)?|u(?:long)?long{_VECTOR}",
}


def source_names(symbols: Iterable[str]) -> dict[str, str]:
    """Each kernel's name as its source spells it. Only overloads keep their parameter types."""
    full = {symbol: demangled(symbol) for symbol in symbols}
    short = {symbol: split_off(name, "(", ")")[0] for symbol, name in full.items()}
    uses = Counter([*short.values(), *(full[symbol] for symbol in full if full[symbol] != short[symbol])])
    return {
        symbol: next((name for name in (short[symbol], full[symbol]) if uses[name] == 1), symbol)
        for symbol in full
    }


def demangled(symbol: str) -> str:
    """Without the return type, and without namespaces that a source cannot name."""
    if not symbol.startswith("_Z"):
        return symbol
    try:
        import pycxxfilt
    except ImportError:
        raise BuildError(f"pycxxfilt is not installed. {INSTALL_ADVICE}") from None
    try:
        name: str = pycxxfilt.demangle(symbol.partition(LOCAL_SUFFIX)[0]) or symbol
    except ValueError:
        return symbol
    return re.sub(r"\(anonymous namespace\)::|\b_INTERNAL\w+::", "", name).removeprefix("void ")


def plain_name(symbol: str) -> str:
    """A kernel's name with its namespaces, and without template arguments or parameters."""
    name = split_off(split_off(demangled(symbol), "(", ")")[0], "<", ">")[0]
    return name.rpartition(" ")[2]


def source_parameters(
    symbol: str, count: int, type_symbol: str | None, kernels: Iterable[Declaration]
) -> tuple[SourceParameter, ...]:
    """The types come from the kernel's symbol or, for an `extern "C"` kernel, from its probe's."""
    name = plain_name(symbol)
    is_c = not symbol.startswith("_Z")
    is_instance = split_off(demangled(symbol), "(", ")")[0].endswith(">")
    declared = [
        kernel
        for kernel in kernels
        if name == (kernel.name.rpartition(":")[2] if is_c else kernel.name)
        and (kernel.has_c_linkage, kernel.is_template) == (is_c, is_instance)
    ]
    signature = split_off(demangled(type_symbol), "<", ">")[1] if type_symbol else demangled(symbol)
    types = list(split_at_commas(split_off(signature, "(", ")")[1]))
    if len(types) != count:
        return ()
    return tuple(
        SourceParameter(parameter, pointer_spelling(text), element_of(text))
        for parameter, text in zip(_parameter_names(declared, types), types, strict=True)
    )


def named_parameters(symbol: str, count: int, kernels: list[Declaration]) -> tuple[SourceParameter, ...]:
    """As `source_parameters`, with no probe. An `extern "C"` kernel's then have names and no types."""
    if symbol.startswith("_Z"):
        return source_parameters(symbol, count, None, kernels)
    declared = [each for each in kernels if each.has_c_linkage and each.name.rpartition(":")[2] == symbol]
    return tuple(SourceParameter(name, "") for name in _parameter_names(declared, [""] * count))


def pointer_spelling(demangled_type: str) -> str:
    return re.sub(r"^([^*(]+) const\*", r"const \1*", demangled_type)


def element_of(pointer: str) -> str | None:
    match = re.fullmatch(r"([^*]+?)(?: const| volatile)*\*(?: const| restrict)*", pointer)
    pointee = match[1] if match else ""
    return next((name for name, pattern in _ELEMENTS.items() if re.fullmatch(pattern, pointee)), None)


def _parameter_names(overloads: list[Declaration], types: list[str]) -> list[str]:
    """A typedef may hide which overload has `types`. A name is then given only where all agree."""
    shapes = list(map(type_shape, types))
    certain = [overload for overload in overloads if overload.shapes == shapes and not overload.is_template]
    lists = [list(_with_pack_expanded(overload.names, len(types))) for overload in certain or overloads]
    possible = [names for names in lists if len(names) == len(types)] or [[""] * len(types)]
    return [choices[0] if len(set(choices)) == 1 else "" for choices in zip(*possible, strict=True)]


def _with_pack_expanded(names: list[str], count: int) -> Iterator[str]:
    for name in names:
        if name.endswith("..."):
            yield from (name[:-3] and f"{name[:-3]}[{index}]" for index in range(count - len(names) + 1))
        else:
            yield name


def split_off(text: str, opener: str, closer: str) -> tuple[str, str]:
    """What stands before the brackets that end `text`, and what is in them."""
    depth = 0
    for index in reversed(range(len(text)) if text.endswith(closer) else ()):
        depth += {closer: 1, opener: -1}.get(text[index], 0)
        if depth == 0:
            return text[:index], text[index + 1 : -1]
    return text, ""


def split_at_commas(text: str) -> Iterator[str]:
    """Commas inside brackets do not count. The demangler sets the operators < and > between spaces."""
    start = depth = 0
    for match in re.finditer(r" [<>]{1,2}=? |->|[<>()\[\]{},]", text):
        if match[0] == "," and not depth:
            yield text[start : match.start()].strip()
            start = match.end()
        depth += (match[0] in tuple("<([{")) - (match[0] in tuple(">)]}"))
    if text:
        yield text[start:].strip()
