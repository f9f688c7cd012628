"""Reads the cache's folders and limits from the environment."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from ptxwheel import environment
from ptxwheel.errors import ArgumentError

DEFAULT_SIZE_LIMIT = 1 << 30
DEFAULT_LOCK_SECONDS = 60.0

_CACHE_VARIABLES = [
    each.name for each in (environment.CACHE_DIR, environment.CACHE_PATH, environment.CACHE_SIZE)
]
_Value = TypeVar("_Value")


def _root() -> Path:
    if chosen := environment.CACHE_DIR.read():
        return chosen
    # Importing platformdirs would add a quarter to a cached start, and on Linux its answer is this one.
    usual = environment.XDG_CACHE_HOME.text() or os.path.join(environment.HOME.text(), ".cache")
    if sys.platform == "linux" and os.path.isabs(usual):
        return Path(os.path.abspath(usual), "ptxwheel")
    import platformdirs

    return environment.parse_folder(platformdirs.user_cache_dir("ptxwheel"))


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
            for name in environment.names()
            if name.startswith("PTXWHEEL_CACHE") and name not in _CACHE_VARIABLES
        ]

        def parsed(variable: str, text: str, parse: Callable[[str], _Value]) -> _Value | None:
            try:
                return parse(text) if text else None
            except (ArgumentError, OSError) as error:
                problems.append(f"{variable} is ignored: {error}")
                return None

        def setting(variable: environment.Variable[_Value], default: _Value) -> _Value:
            value = parsed(variable.name, variable.text(), variable.parse)
            return default if value is None else value

        try:
            root = _root()
        except (ArgumentError, OSError, RuntimeError, KeyError) as error:  # platformdirs' releases differ
            root = None
            problems.append(
                f"there is no cache folder ({error}), so every process assembles its own modules; "
                "set PTXWHEEL_CACHE_DIR to a folder of your own"
            )
        listed = environment.CACHE_PATH.read() or []
        layers = [parsed("A part of PTXWHEEL_CACHE_PATH", text, environment.parse_folder) for text in listed]
        size_limit = setting(environment.CACHE_SIZE, DEFAULT_SIZE_LIMIT)
        lock_seconds = setting(environment.LOCK_TIMEOUT, DEFAULT_LOCK_SECONDS)
        return cls(root, tuple(filter(None, layers)), size_limit, lock_seconds, tuple(problems))
