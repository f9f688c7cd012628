"""Reads the cache's folders and limits from the environment."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from ptxwheel.errors import ArgumentError
from ptxwheel.sizes import parse_size

DEFAULT_SIZE_LIMIT = 1 << 30
DEFAULT_LOCK_SECONDS = 60.0

_CACHE_VARIABLES = ("PTXWHEEL_CACHE_DIR", "PTXWHEEL_CACHE_PATH", "PTXWHEEL_CACHE_SIZE")
_Value = TypeVar("_Value")


def _parse_seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentError(f"{text!r} is not a number of seconds; write it like 30")


def _absolute(text: str) -> Path:
    expanded = os.path.expanduser(text.strip().strip('"'))  # cmd's `set` keeps quotes and spaces
    if expanded.startswith("~"):
        raise OSError(f"{text} needs a home folder, and this user has none")
    return Path(os.path.abspath(expanded))


def _root() -> Path:
    if chosen := os.environ.get("PTXWHEEL_CACHE_DIR", "").strip():
        return _absolute(chosen)
    import platformdirs  # slow to import

    return _absolute(platformdirs.user_cache_dir("ptxwheel"))


class Settings(NamedTuple):
    """The cache's settings. A malformed one is replaced by its default and described in `problems`."""

    root: Path | None
    layers: tuple[Path, ...] = ()
    size_limit: int = DEFAULT_SIZE_LIMIT
    lock_seconds: float = DEFAULT_LOCK_SECONDS
    problems: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls) -> Self:
        problems = [
            f"{name} is ignored: the cache's variables are {', '.join(_CACHE_VARIABLES)}"
            for name in os.environ
            if name.startswith("PTXWHEEL_CACHE") and name not in _CACHE_VARIABLES
        ]

        def parsed(variable: str, text: str, parse: Callable[[str], _Value]) -> _Value | None:
            try:
                return parse(text) if text.strip() else None
            except (ArgumentError, OSError) as error:
                problems.append(f"{variable} is ignored: {error}")
                return None

        def setting(variable: str, parse: Callable[[str], _Value], default: _Value) -> _Value:
            value = parsed(variable, os.environ.get(variable, ""), parse)
            return default if value is None else value

        try:
            root = _root()
        except (OSError, RuntimeError, KeyError) as error:  # which one depends on platformdirs' release
            root = None
            problems.append(
                f"there is no cache folder ({error}), so every process assembles its own modules; "
                "set PTXWHEEL_CACHE_DIR to a folder of your own"
            )
        listed = os.environ.get("PTXWHEEL_CACHE_PATH", "").split(os.pathsep)
        layers = [parsed("A part of PTXWHEEL_CACHE_PATH", text, _absolute) for text in listed]
        size_limit = setting("PTXWHEEL_CACHE_SIZE", parse_size, DEFAULT_SIZE_LIMIT)
        lock_seconds = setting("PTXWHEEL_LOCK_TIMEOUT", _parse_seconds, DEFAULT_LOCK_SECONDS)
        return cls(root, tuple(filter(None, layers)), size_limit, lock_seconds, tuple(problems))
