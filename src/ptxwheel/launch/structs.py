"""Struct parameters whose layouts the build recorded: packing them by field name, and checking a caller's."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptxwheel.bundle.manifest import Field, SourceParameter
from ptxwheel.errors import ArgumentError, ArgumentTypeError, choices
from ptxwheel.launch import arguments
from ptxwheel.ptx.signatures import Parameter

AddressOf = Callable[[object, str, SourceParameter], int]
"""Takes an array for a pointer of that name and type."""


def pack(value: Any, declared: SourceParameter, size: int, name: str, address_of: AddressOf) -> bytes:
    """A mapping by its fields' names, or else a struct of the caller's own."""
    if not isinstance(value, Mapping):
        data = arguments.encode(value, Parameter("struct", size, 1, 0), name, declared.type)
        if declared.fields and (difference := _difference(_type_of(value), declared.fields)):
            raise ArgumentError(
                f"{name} is not laid out like the kernel's {declared.type}: {difference}. Correct it, or "
                f"pass a dict of {', '.join(field.name for field in declared.fields)}"
            )
        return data
    if not declared.fields:
        raise ArgumentTypeError(
            f"{name} is a mapping, but the fields of {declared.type or 'its struct'} were not recorded: "
            "pass a NumPy record, a ctypes structure or bytes. docs/launching.md says which take a mapping"
        )
    known = [field.name for field in declared.fields]
    if unknown := [key for key in value if key not in known]:
        raise ArgumentError(
            f"{name}: {declared.type} has no field {unknown[0]!r}. {choices(str(unknown[0]), known)}"
        )
    if missing := [key for key in known if key not in value]:
        raise ArgumentError(f"{name} lacks {', '.join(missing)}: give every field of {declared.type}")
    packed = bytearray(size)
    for field in declared.fields:
        data = _pack_field(value[field.name], field, field.shape, f"{field.name} of {name}", address_of)
        packed[field.offset : field.offset + len(data)] = data
    return bytes(packed)


def _pack_field(value: Any, field: Field, shape: Sequence[int], name: str, address_of: AddressOf) -> bytes:
    if shape:
        is_sequence = isinstance(value, Sequence | ctypes.Array) or bool(getattr(value, "shape", ()))
        if not is_sequence or len(value) != shape[0]:
            raise ArgumentError(
                f"{name} is an array of {shape[0]} in the struct: pass a sequence of that length"
            )
        items = (
            _pack_field(item, field, shape[1:], f"item {n} of {name}", address_of)
            for n, item in enumerate(value)
        )
        return b"".join(items)
    declared = SourceParameter(field.name, field.type, field.element, field.fields)
    if field.kind == "struct":
        return pack(value, declared, field.size, name, address_of)
    parameter = Parameter(field.kind, field.size, 1, 0)
    if "*" in field.type and arguments.is_array_for(parameter, value):
        value = address_of(value, name, declared)
    return arguments.encode(value, parameter, name, field.type)


class _Leaf(NamedTuple):
    """A number, a pointer, or a run of bytes."""

    path: str
    offset: int
    size: int
    kind: str
    """"integer", "float", or "struct" for bytes that may stand for anything."""

    def __str__(self) -> str:
        what = {"integer": "an integer or pointer", "float": "a float"}.get(self.kind, "a value")
        return f"{what} of {self.size} bytes at offset {self.offset}"


def _type_of(value: Any) -> Any:
    is_record = getattr(getattr(value, "dtype", None), "names", None)
    return value.dtype if is_record else type(value) if isinstance(value, ctypes.Structure) else None


@functools.lru_cache(maxsize=256)
def _difference(given: Any, fields: tuple[Field, ...]) -> str | None:
    """The caller's fields may have other names, and may spell out padding. Bare bytes say nothing."""
    if given is None:
        return None
    theirs = list(_given_leaves(given, "", 0))
    by_path, by_offset = {each.path: each for each in theirs}, {each.offset: each for each in theirs}
    for wanted in _leaves(fields, "", 0):
        found = by_path.get(wanted.path) or by_offset.get(wanted.offset)
        if (
            found
            and found[1:3] == wanted[1:3]
            and (found.kind == wanted.kind or "struct" in (found.kind, wanted.kind))
        ):
            continue
        is_raw = any(e.kind == "struct" and e.offset <= wanted.offset < e.offset + e.size for e in theirs)
        if wanted.path in by_path or not (is_raw or wanted.kind == "struct"):
            other = f"{found.path} is {found}" if found else "nothing starts there"
            return f"the kernel's {wanted.path} is {wanted}, and here {other}"
    return None


def _items(path: str, offset: int, size: int, count: int | None) -> Iterator[tuple[str, int]]:
    if count is None:
        yield path, offset
    yield from ((f"{path}[{number}]", offset + number * size) for number in range(count or 0))


def _leaves(fields: Sequence[Field], prefix: str, start: int) -> Iterator[_Leaf]:
    for field in fields:
        count = math.prod(field.shape) if field.shape else None
        for path, offset in _items(prefix + field.name, start + field.offset, field.size, count):
            if field.fields:
                yield from _leaves(field.fields, f"{path}.", offset)
            else:
                yield _Leaf(path, offset, field.size, field.kind)


def _given_leaves(kind: Any, path: str, offset: int) -> Iterator[_Leaf]:
    """`kind` is a NumPy dtype or a ctypes type."""
    members, element, count, size, leaf = _of_ctypes(kind) if isinstance(kind, type) else _of_numpy(kind)
    for name, member, at in members:
        yield from _given_leaves(member, f"{path}.{name}".lstrip("."), offset + at)
    if count and size == count:
        yield _Leaf(path, offset, size, "struct")
    elif count:
        for item, at in _items(path, offset, size // count, count):
            yield from _given_leaves(element, item, at)
    elif not members:
        yield _Leaf(path, offset, size, leaf)


class _Type(NamedTuple):
    members: list[tuple[str, Any, int]]
    element: Any
    length: int
    """Of an array, and else 0."""
    size: int
    kind: str


def _of_numpy(dtype: Any) -> _Type:
    members = [(name, *dtype.fields[name][:2]) for name in dtype.names or ()]
    kind = {"f": "float", "i": "integer", "u": "integer", "b": "integer"}.get(dtype.kind, "struct")
    if dtype.kind == "c":
        return _Type([], sys.modules["numpy"].dtype(f"f{dtype.itemsize // 2}"), 2, dtype.itemsize, kind)
    is_swapped = not dtype.isnative
    return _Type(
        members,
        dtype.base,
        math.prod(dtype.shape) * bool(dtype.shape),
        dtype.itemsize,
        "swapped" if is_swapped else kind,
    )


def _of_ctypes(kind: Any) -> _Type:
    size = ctypes.sizeof(kind)
    if issubclass(kind, ctypes.Structure):
        listed = (field for base in reversed(kind.__mro__) for field in vars(base).get("_fields_", ()))
        return _Type(
            [(name, member, getattr(kind, name).offset) for name, member, *_ in listed], None, 0, size, ""
        )
    if issubclass(kind, ctypes.Array):
        element, length = kind, 1
        while issubclass(element, ctypes.Array):
            element, length = element._type_, length * element._length_
        return _Type([], element, length, size, "struct")
    is_float = getattr(kind, "_type_", None) in ("f", "d")
    return _Type(
        [], None, 0, size, "struct" if issubclass(kind, ctypes.Union) else "float" if is_float else "integer"
    )
