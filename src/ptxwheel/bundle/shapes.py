"""The shape of each JSON value in a bundle, so that a damaged one is refused before anything uses it.

A type stands for its instances, `[shape]` for a list, and `{str: shape}` for a table with any keys. A tuple
stands for a list that starts with those items, and any other dict for a table with at least those keys.
"""

from typing import Any, NamedTuple


class _Nullable(NamedTuple):
    """None, absent, or of this shape."""

    shape: Any


_SPAN = (int, int)
_SOURCES = {"root": str, "files": {str: _Nullable(str)}, "folders": {str: [str]}}
INDEX = {
    "kernel": str,
    "package": str,
    "distribution": str,
    "release": str,
    "interface": _Nullable(str),
    "sources": _Nullable(_SOURCES),
    "blocks": [_SPAN],
    "manifests": {str: _SPAN},
    "addons": _Nullable({str: _SPAN}),
}
_FIELDS: list[Any] = []
_FIELDS.append((str, str, _Nullable(str), str, int, int, [int], _FIELDS))
_SOURCE_PARAMETERS = _Nullable([(str, str, _Nullable(str), _Nullable(_FIELDS))])
_FIGURES = (_Nullable(int),) * 3
_FUNCTION = (str, [(str, int, int, int)], *_FIGURES, _SOURCE_PARAMETERS, _Nullable(str), _Nullable([int]))
MODULE = {
    "name": str,
    "body": _Nullable((int, int, int)),
    "parts": _Nullable(_SPAN),
    "source_lines": _Nullable((int, int, int)),
    "digest": str,
    "ptx_version": (int, int),
    "ptx_bytes": int,
    "whole_program": bool,
    "assembler_options": [str],
    "constants": {str: (int, _Nullable([int]), bool)},
    "exports": {str: int},
    "functions": {str: _FUNCTION},
    "measured_on": str,
    "int64_type": _Nullable(str),
    "constant_ids": _Nullable({str: int}),
    "capabilities": _Nullable([int]),
}


def check_shape(record: dict[str, Any], shape: dict[str, Any]) -> None:
    for key, inner in shape.items():
        if not _fits(record.get(key), inner):
            raise ValueError(f"{key!r} is missing or malformed")


def _fits(value: Any, shape: Any) -> bool:
    if type(shape) is type:
        return isinstance(value, shape)
    if isinstance(shape, _Nullable):
        return value is None or _fits(value, shape.shape)
    if isinstance(shape, tuple):
        return isinstance(value, list) and all(map(_fits, value + [None] * len(shape), shape))
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(_fits(item, shape[str]) for item in value.values())
    return all(_fits(value.get(key), inner) for key, inner in shape.items())
