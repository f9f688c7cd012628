"""TOML tables that know where they came from, so that each error names its file and key."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ptxwheel_build.config.text import decode, read_bytes
from ptxwheel_build.errors import BuildError, suggestion

_MOST_LEVELS = 64
_MOST_BITS = 128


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
        value = self.values.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, f"expected true or false, not {value!r}.")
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
    # Web pages and chat programs indent with no-break spaces.
    text = decode(read_bytes(path, name), name).replace("\xa0", " ")
    try:
        values = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BuildError(f"{name} is not valid TOML: {error}.{_advice(text, str(error))}") from None
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError:  # Python refuses to convert thousands of digits
        raise _too_long(name) from None
    _check_limits(values, name, 0)
    return Table(values, name)


def _check_limits(value: object, name: str, depth: int) -> None:
    """Dotted keys and hexadecimal get past the parser at any size, and would break the next message."""
    if depth > _MOST_LEVELS:
        raise _too_deep(name)
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise _too_long(name)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_limits(inner, name, depth + 1)


def _too_deep(name: str) -> BuildError:
    return BuildError(f"{name} nests lists or tables more than {_MOST_LEVELS} deep. Flatten them.")


def _too_long(name: str) -> BuildError:
    return BuildError(
        f"{name} has an integer of more than {_MOST_BITS} bits. Shorten it, or put it in quotes."
    )


def _advice(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.rstrip().split("\n")[-1] if place is None else text.split("\n")[int(place[1]) - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        remedy = "Use straight quotes."
    elif line.lstrip().startswith("```"):
        remedy = "Remove the Markdown fences."
    elif "\\" in line:
        remedy = "Write paths with forward slashes."
    else:
        remedy = 'Each key is given once, lists and tables are closed, and text such as "9.0a" has quotes.'
    return f"\n    {line.strip()[:200]}\n{remedy}"
