"""Refuses a file or a key that has nearly the right name or place, and would be ignored or misread."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ptxwheel_build.config.tables import Table, parse_toml
from ptxwheel_build.errors import BuildError

_TOML_SUFFIXES = ("toml", "toml.txt", "toml.toml", "tml", "tom", "tmol")
_MARK = "ptxwheel-at-line-start-"


def lookalikes(folder: Path, wanted: str) -> list[str]:
    """The names in `folder` that are `wanted` or nearly so, with case as it is stored on any system."""

    def is_alike(name: str) -> bool:
        stem, _, suffix = name.lower().strip().partition(".")
        matcher = difflib.SequenceMatcher(None, stem, wanted.removesuffix(".toml"))
        return suffix in _TOML_SUFFIXES and matcher.ratio() >= 0.75

    return sorted(filter(is_alike, os.listdir(folder))) if folder.is_dir() else []


def refuse_misnamed(right: Path, root: Path | None, other_folders: Iterable[Path] = ()) -> None:
    """Where the file `right` is absent, nothing like it may be beside it or in `other_folders`."""
    if right.name in lookalikes(right.parent, right.name):
        return
    for folder in (right.parent, *other_folders):
        for name in lookalikes(folder, right.name):
            found, wanted = ((p.relative_to(root) if root else p).as_posix() for p in (folder / name, right))
            raise BuildError(f"{found} would be ignored. Rename it to {wanted}, or remove it.")


def refuse_stray_keys(text: str, file: str, keys: Iterable[str]) -> None:
    """A setting below a header such as [module.variants] belongs to that table, and would name a macro.

    Only the parser knows which table a line is in, so it reads the file again with those keys marked.
    """
    marked = parse_toml(re.sub(rf"(?m)^[ \t]*(?=({'|'.join(keys)})[ \t]*=)", _MARK, text), file)
    for table in (marked, *marked.tables("module")):
        for key, value in table.values.items():
            if isinstance(value, dict) and key != "module":
                _refuse_marked_keys(table.table(key))


def _refuse_marked_keys(table: Table) -> None:
    for key, value in table.values.items():
        if key.startswith(_MARK):
            name = key.removeprefix(_MARK)
            raise table.error(
                name,
                "this setting comes after a table's header, so it is part of that table. Move it above the "
                f'header. If it is meant as a name in the table, write it in quotes: "{name}".',
            )
        if isinstance(value, dict):
            _refuse_marked_keys(table.table(key))
