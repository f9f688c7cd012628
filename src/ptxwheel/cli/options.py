"""Options that several subcommands share."""

import argparse
import itertools
from collections.abc import Iterable
from contextlib import suppress

from ptxwheel.errors import ArgumentError, TargetError
from ptxwheel.targets import Target, parse_targets


def add_package(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--package", help="the package to take the kernel from, if several have its name")


def add_arch(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--arch",
        nargs="+",
        action="extend",
        help=f"{purpose}: compute capabilities such as 8.0 or sm_90, or `all` for those of every target",
    )


def add_set(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=purpose)


def architectures(words: list[str], shipped: Iterable[Target]) -> list[Target]:
    named = [word for word in words if word != "all"]
    try:
        targets = [*(parse_targets(named) if named else ()), *(shipped if "all" in words else ())]
    except TargetError as error:
        raise ArgumentError(f"--arch: {error}") from None
    return sorted({Target(*target.capability) for target in targets})


def _value(text: str) -> object:
    """A number, true, false, none, a word, or several of them with commas between."""
    if "," in text:
        return tuple(_value(part.strip()) for part in text.split(","))
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def combinations(assignments: list[str]) -> list[dict[str, object]]:
    """Read `--set`. A name given several times takes each of its values, with each of the others'."""
    values: dict[str, list[object]] = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if not (name and text):
            raise ArgumentError(f"--set takes NAME=VALUE, not {assignment!r}.")
        values.setdefault(name, []).append(_value(text))
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]
