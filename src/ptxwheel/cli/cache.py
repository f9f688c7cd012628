"""Show, trim or empty the cubin cache. Only ptxwheel's own files are ever removed."""

import argparse
import os
from pathlib import Path
from typing import Any

from ptxwheel.cache import Settings, upkeep
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, add_common_options, counted, format_size, table
from ptxwheel.errors import ArgumentError, Error
from ptxwheel.sizes import parse_size

_DAY_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action="info")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    for name, purpose in (
        ("info", "show the folders, their entries and the size limit (the default)"),
        ("prune", "remove the least recently used entries beyond the size limit, and abandoned files"),
        ("clear", "remove every entry of every release; read-only layers are left alone"),
    ):
        action = actions.add_parser(name, help=purpose, description=purpose)
        action.set_defaults(action=name)
        add_common_options(action)
        if name == "prune":
            action.add_argument("--max-size", metavar="SIZE", help="a limit for this run, such as 200M")
            action.add_argument(
                "--unused-days", type=float, metavar="DAYS", help="also remove entries unused for this long"
            )


def run(arguments: argparse.Namespace) -> Report:
    settings = Settings.from_environment()
    if arguments.action == "info":
        data = describe(settings)
        unread = [failure for place in (data, *data["layers"]) for failure in place["failures"]]
        problems = [f"Problem: {each}" for each in settings.problems] + [
            f"Could not read: {each}" for each in unread
        ]
        return Report(data, "\n".join([render(data), *problems]), FAILED if problems else SUCCEEDED)
    # A misspelt limit must not make us remove what the user meant to keep.
    if settings.root is None or (settings.problems and arguments.action == "prune"):
        raise Error("; ".join(settings.problems))
    if arguments.action == "clear":
        removal = upkeep.clear(settings.root)
    else:
        limit = settings.size_limit if arguments.max_size is None else parse_size(arguments.max_size)
        days = arguments.unused_days
        if days is not None and not days >= 0:
            raise ArgumentError(f"--unused-days takes 0 or more, not {days:g}.")
        removal = upkeep.prune(settings.root, limit, None if days is None else days * _DAY_SECONDS)
    lines = [
        f"Removed {counted(removal.files, 'file')} ({format_size(removal.size)}) from {settings.root}.",
        *(f"Could not read or remove: {failure}" for failure in removal.failures),
    ]
    data = {
        "root": str(settings.root),
        "removed_files": removal.files,
        "removed_bytes": removal.size,
        "failures": removal.failures,
    }
    return Report(data, "\n".join(lines), FAILED if removal.failures else SUCCEEDED)


def _contents(root: Path | None) -> dict[str, Any]:
    sizes: dict[str, list[int]] = {}
    _, files, failures = upkeep.scan(root) if root else upkeep.Listing([], [], [])
    for file in files:
        if file.is_entry:
            sizes.setdefault(os.path.basename(os.path.dirname(file.path)), []).append(file.size)
    return {
        "root": root and str(root),
        "entries": sum(map(len, sizes.values())),
        "bytes": sum(map(sum, sizes.values())),
        "releases": [
            {"folder": folder, "entries": len(sizes[folder]), "bytes": sum(sizes[folder])}
            for folder in sorted(sizes)
        ],
        "failures": failures,
    }


def describe(settings: Settings) -> dict[str, Any]:
    return {
        **_contents(settings.root),
        "size_limit": settings.size_limit,
        "layers": [_contents(layer) for layer in settings.layers],
        "problems": list(settings.problems),
    }


def render(data: dict[str, Any]) -> str:
    lines = []
    places = [("Cache", data), *(("Read-only layer", layer) for layer in data["layers"])]
    for title, place in places:
        amount = f"{counted(place['entries'], 'entry', 'entries')}, {format_size(place['bytes'])}"
        limit = f" of {format_size(place['size_limit'])}" if "size_limit" in place else ""
        lines.append(f"{title}: {place['root'] or 'none'} ({amount}{limit})")
        if rows := [(r["folder"], r["entries"], format_size(r["bytes"])) for r in place["releases"]]:
            lines.append(table(("release", "entries", "size"), rows))
    return "\n".join(lines)
