"""Makes fattn's errors name an argument as the caller of an adapter wrote it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ptxwheel.errors import Error

Names = Mapping[str, str]
"""The caller's name for each of fattn's arguments that the caller knows by another."""

# These are also ordinary words in the messages, so they count as names only in the first place.
_WORDS = {"mask", "scale", "window", "dropout", "causal", "out"}


def as_text(names: Names) -> str:
    """The form that an operator can take."""
    return " ".join([f"{ours}={theirs}" for ours, theirs in names.items()])


def renamed(message: str, names: Names | str | None) -> str:
    table = dict(pair.split("=") for pair in names.split()) if isinstance(names, str) else names or {}

    def replace(word: re.Match[str]) -> str:
        return word[0] if word[0] in _WORDS and word.start() else table.get(word[0], word[0])

    return re.sub(r"\w+", replace, message)


def rename_in(error: Error, names: Names | str | None) -> None:
    error.args = (renamed(error.args[0], names),)


@contextmanager
def renaming(names: str | None) -> Iterator[None]:
    """For an operator. A plain eager call uses `rename_in`, which costs nothing until there is an error."""
    try:
        yield
    except Error as error:
        rename_in(error, names)
        raise
