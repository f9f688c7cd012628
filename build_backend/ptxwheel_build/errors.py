"""How a build fails."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

from ptxwheel.errors import Error


class BuildError(Error):
    """A project cannot be built as it stands. The message is all that its author needs."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest choice, or all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Front ends print the traceback of any exception but SystemExit."""
    try:
        yield
    except (Error, OSError) as error:
        raise SystemExit(f"ptxwheel: error: {error}") from None
