"""Options that several subcommands share."""

import argparse
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ptxwheel.errors import ArgumentError, TargetError
from ptxwheel.targets import VULKAN, Target, parse_targets

_MOST_SECONDS = 86400


def add_package(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--package", help="the package to take the kernel from, if several have its name")


class _Architectures(argparse.Action):
    """Passes on the positional words that argparse gives to `--arch`, which takes a list."""

    def __call__(self, parser: Any, namespace: Any, words: Any, option_string: str | None = None) -> None:
        count = 1 + len(list(itertools.takewhile(_is_meant_as_arch, words[1:]))) if self.const else len(words)
        namespace.arch = [*(namespace.arch or ()), *words[:count]]
        if words[count:]:
            setattr(namespace, self.const, [*(getattr(namespace, self.const) or ()), *words[count:]])


def _is_meant_as_arch(word: str) -> bool:
    with suppress(TargetError):
        return bool(parse_targets(word))
    return bool(re.fullmatch(r"all|(sm|compute)?[_-]?\d[\d.]*\w?", word))  # misspelt, like 8.x


def add_arch(parser: argparse.ArgumentParser, purpose: str, positional: str | None = None) -> None:
    """`positional` names a list argument, with action "extend", for the words after the capabilities."""
    parser.add_argument(
        "--arch",
        nargs="+",
        action=_Architectures,
        const=positional,
        help=f"{purpose}: compute capabilities such as 8.0 or sm_90, or `all` for those of every target",
    )


def device(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_set(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=purpose)


def add_timeout(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help=f"{purpose} (default: %(default)s)"
    )


def check_timeout(seconds: float) -> None:
    if not 0 < seconds <= _MOST_SECONDS:
        raise ArgumentError(f"--timeout must be more than 0 and at most {_MOST_SECONDS} seconds.")


def architectures(words: list[str], shipped: Iterable[Target]) -> list[Target]:
    named = [word for word in words if word != "all"]
    try:
        targets = [
            *(parse_targets(named) if named else ()),
            *(set(shipped) - {VULKAN} if "all" in words else ()),
        ]
    except TargetError as error:
        raise ArgumentError(f"--arch: {error}") from None
    if VULKAN in targets:
        raise ArgumentError("--arch names NVIDIA GPUs. Only its own driver can compile for a Vulkan device.")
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
