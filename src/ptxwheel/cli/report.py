"""The result of a subcommand, and helpers for formatting its text."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ptxwheel import targets

SUCCEEDED, FAILED, MISUSED, INTERRUPTED = 0, 1, 2, 130


class Report(NamedTuple):
    """One result, as JSON and for people."""

    data: dict[str, Any]
    text: str
    status: int = SUCCEEDED


def add_common_options(parser: argparse.ArgumentParser) -> None:
    # With no default of their own, they work before or after any subcommand.
    absent = argparse.SUPPRESS
    parser.add_argument("--json", action="store_true", default=absent, help="print one JSON object")
    parser.add_argument("-v", "--verbose", action="store_true", default=absent, help="log each load")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_size(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >> power:
            return f"{size / (1 << power):.1f} {unit}"
    return f"{size} B"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def oldest_driver(needed: targets.Version) -> dict[str, Any]:
    """Describe the oldest driver for PTX that needs this CUDA release."""
    cuda, branch = targets.oldest_driver(needed)
    return {"cuda": targets.format_version(cuda), "branch": branch}
