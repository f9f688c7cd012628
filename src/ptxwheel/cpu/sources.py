"""A module as its author wrote it: the names of its kernels and their pointers, and its lines of source."""

import ctypes
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ptxwheel.bundle.manifest import Field, FunctionInfo
from ptxwheel.cpu.decoder import Image

if TYPE_CHECKING:
    from ptxwheel.ptx.source_lines import SourceLines

_POINTER_BYTES = 8
_CXX_RUNTIME = "libc++abi.dylib" if sys.platform == "darwin" else "libstdc++.so.6"


class Pointer(NamedTuple):
    """Eight bytes of a kernel's parameters that may hold an address."""

    name: str
    """Such as "params.out". It is empty if the source's names are unknown."""
    argument: int
    """Counting from 1."""
    byte: int | None = None
    """Its place in a struct whose fields are unknown."""

    def __str__(self) -> str:
        whole = f"{self.name} (argument {self.argument})" if self.name else f"argument {self.argument}"
        return whole if self.byte is None else f"the pointer at byte {self.byte} of {whole}"


class Source:
    """`functions` is the manifest's, and `read_lines` gives the bundle's table if it has one."""

    def __init__(
        self,
        image: Image,
        functions: Mapping[str, FunctionInfo] | None = None,
        read_lines: Callable[[], "SourceLines | None"] = lambda: None,
    ) -> None:
        self.image, self._functions, self._read_lines = image, functions or {}, read_lines

    @functools.cached_property
    def lines(self) -> "SourceLines":
        return self._read_lines() or self.image.source_lines()

    def kernel_name(self, symbol: str) -> str:
        """With the types of its parameters, unless it is `extern "C"`."""
        if not symbol.startswith("_Z"):
            return symbol
        key, info = self._function(symbol)
        if info is None or len(info.source_parameters) != len(info.parameters) or not info.parameters:
            return _demangled(symbol) or (info and info.source_name) or key
        name = info.source_name or key
        types = ", ".join(each.type for each in info.source_parameters)
        return name if name.endswith(")") else f"{name}({types})"

    def pointers(self, symbol: str) -> dict[int, Pointer]:
        """By their offsets in the parameter block."""
        found: dict[int, Pointer] = {}
        _, info = self._function(symbol)
        pairs = itertools.zip_longest(info.parameters, info.source_parameters) if info else ()
        for number, (parameter, declared) in enumerate(pairs, 1):
            name, start = declared.name if declared else "", parameter.offset
            if declared and declared.fields:
                paths = _paths(declared.fields, name, start)
                found |= {offset: Pointer(path.lstrip("."), number) for offset, path in paths}
            elif parameter.kind == "struct":
                places = range(0, parameter.size - _POINTER_BYTES + 1, _POINTER_BYTES)
                found |= {start + byte: Pointer(name, number, byte) for byte in places}
            elif parameter.size == _POINTER_BYTES:
                found[start] = Pointer(name, number)
        return found

    def _function(self, symbol: str) -> tuple[str, FunctionInfo | None]:
        return next((each for each in self._functions.items() if each[1].symbol == symbol), (symbol, None))


def _paths(fields: Sequence[Field], prefix: str, start: int) -> Iterator[tuple[int, str]]:
    for field in fields:
        for number, index in enumerate(itertools.product(*map(range, field.shape))):
            path = f"{prefix}.{field.name}" + "".join(f"[{each}]" for each in index)
            offset = start + field.offset + number * field.size
            yield from _paths(field.fields, path, offset)
            if field.size == _POINTER_BYTES and not field.fields:
                yield offset, path


def _demangled(symbol: str) -> str | None:
    """For PTX that no build has named. Windows has no library that reads these symbols."""
    try:
        runtime = ctypes.CDLL(_CXX_RUNTIME)
    except OSError:
        return None
    demangle = runtime["__cxa_demangle"]
    demangle.restype = ctypes.POINTER(ctypes.c_char)
    if not (text := demangle(symbol.encode(), None, None, None)):
        return None
    name = ctypes.string_at(text).decode(errors="replace")
    ctypes.CDLL(None).free(text)
    return re.sub(r"^void |\(anonymous namespace\)::|\b_INTERNAL\w+::", "", name)
