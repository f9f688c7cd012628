"""What a build prints. Front ends show it when they are verbose, or when the build fails."""

import sys


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"ptxwheel: warning: {text}")
