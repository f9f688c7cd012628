"""Reads the parts of kernel.toml that a source sees as macros: defines, axes of variants, and constants."""

import re

from ptxwheel.bundle.manifest import INT32, Constant
from ptxwheel_build.config.tables import Table

_IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
_SEVERAL_DEFINES = r"(-D)?\w+=[\w.+-]*([,;\s]+(-D\w+(=[\w.+-]*)?|[A-Z_][A-Z0-9_]*=[\w.+-]*))+"


def read_axis(variants: Table, axis: str) -> dict[str, dict[str, str]]:
    """For each label, the defines that it stands for."""
    values = variants.values[axis]
    if values in ([], {}):
        raise variants.error(axis, "it has no values, so nothing would be built. Give it at least one.")
    if isinstance(values, dict):
        return {label: read_defines(variants.table(axis), label) for label in values}
    if isinstance(values, str) and re.fullmatch(r"\w+([,;] *\w+)+", values):
        raise variants.error(axis, f"{values!r} would be one value. Write a list, as in [64, 128].")
    texts = [_define(variants, axis, value) for value in (values if isinstance(values, list) else [values])]
    labels = {re.sub(r"[^\w.-]+", "_", text): {axis: text} for text in texts}
    if len(labels) < len(texts):
        raise variants.error(axis, f"{values!r} repeats a value. Give each once.")
    return labels


def read_defines(table: Table, key: str) -> dict[str, str]:
    """A table, or a list such as ["N=4", "FAST"]."""
    if isinstance(table.values.get(key), list | str):
        for item in table.strings(key):
            if re.fullmatch(_SEVERAL_DEFINES, item.strip()):
                raise table.error(key, f'{item!r} would be one define. Write a list, as in ["A=1", "B=2"].')
        pairs = (item.removeprefix("-D").partition("=") for item in table.strings(key))
        values = {name.strip(): value.strip() if equals else "1" for name, equals, value in pairs}
        table = Table({key: values}, table.file, table.prefix)
    defines = table.table(key)
    return {name: _define(defines, name, value) for name, value in defines.values.items()}


def _define(table: Table, name: str, value: object) -> str:
    check_identifier(table, name)
    if not isinstance(value, int | float | str) or re.search(r"[\n\0]", str(value)):
        raise table.error(name, f"a define is a number, a boolean or one line of text, not {value!r}.")
    return str(int(value) if isinstance(value, bool) else value)


def read_constant(table: Table, name: str) -> Constant:
    check_identifier(table, name)
    value = table.values[name]
    numbers = value if isinstance(value, list) else [value]
    if not numbers or not all(isinstance(number, int) and number in INT32 for number in numbers):
        raise table.error(name, f"a constant is false, true, an int32 or a list of int32, not {value!r}.")
    if isinstance(value, list):
        return Constant(int(value[0]), tuple(dict.fromkeys(map(int, value))))
    return Constant(int(value), (0, 1) if isinstance(value, bool) else None)


def check_identifier(table: Table, name: str) -> None:
    if not re.fullmatch(_IDENTIFIER, name):
        raise table.error(name, "this is not a C identifier. Use letters, digits and underscores.")
