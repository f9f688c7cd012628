"""TOML tables that know where they came from, so that each error names its file and key."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptxwheel_build.config.text import UNKNOWN_LETTER, decode, not_unicode, read_bytes
from ptxwheel_build.errors import BuildError, suggestion

_MOST_CHARACTERS = 1_000_000
_MOST_DOTS = 500


class Table:
    def __init__(self, values: dict[str, Any], file: str, prefix: str = "") -> None:
        self.values = values
        self.file = file
        self.prefix = prefix

    def error(self, key: str, problem: str) -> BuildError:
        return BuildError(f"{self.file}: {self.prefix}{key}: {problem}")

    def allow_only(self, *keys: str) -> None:
        """Refuse other keys. An underscore may stand for a hyphen."""
        respelt: dict[str, Any] = {}
        for key, value in self.values.items():
            known = key.replace("_", "-")
            if known not in keys:
                raise self.error(key, f"unknown key. {suggestion(key, keys)}")
            if known in respelt:
                raise self.error(key, f"{known} is given twice. Remove one.")
            respelt[known] = value
        self.values = respelt

    def string(self, key: str) -> str | None:
        value = self.values.get(key)
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise self.error(key, f"expected text in quotes, not {value!r}.")
        return value and value.strip()

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.error(key, f"expected true or false without quotes, not {value!r}.")
        return value

    def strings(self, key: str) -> list[str]:
        """A list of strings, or one alone."""
        value = self.values.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, f"expected a list of strings in quotes, not {value!r}.")
        return items

    def table(self, key: str) -> "Table":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, f"expected a table such as {{ NAME = ... }}, not {value!r}.")
        return Table(value, self.file, f"{self.prefix}{key}.")

    def tables(self, key: str) -> Iterator["Table"]:
        """Each `[[key]]`, counted from 1, or the one `[key]`."""
        value = self.values.get(key, [])
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            if not isinstance(item, dict):
                raise self.error(key, f"expected [[{key}]] tables, not {item!r}.")
            yield Table(item, self.file, f"{self.prefix}{key}[{number}].")


def read_toml(path: Path, name: str) -> Table:
    return parse_toml(decode(read_bytes(path, name), name), name)


def parse_toml(text: str, name: str) -> Table:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if len(text) > _MOST_CHARACTERS or any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
        raise BuildError(
            f"{name} is too large. It may have {_MOST_CHARACTERS:,} characters, "
            f"and {_MOST_DOTS} dots in a line."
        )
    try:
        values = tomllib.loads(text)
        shown = repr(values)  # as any later message would
    except (ValueError, RecursionError) as error:
        raise BuildError(
            f"{name} is not valid TOML: {error}. Use straight quotes around text, plain spaces, forward "
            "slashes in paths, and LF or CRLF at the end of a line."
        ) from None
    if repr(UNKNOWN_LETTER)[1:-1] in shown:
        raise not_unicode([name])
    return Table(values, name)
