"""What a build prints. Front ends show it when they are verbose, or when the build fails."""

import sys
from collections.abc import Iterable


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"ptxwheel: warning: {text}")


def listed(items: Iterable[object], most: int | None = None) -> str:
    """The items with commas between them, cut short after `most`."""
    words = list(map(str, items))
    rest = words[most:] if most else []
    return ", ".join(words[:most]) + (f" and {len(rest)} more" if rest else "")
