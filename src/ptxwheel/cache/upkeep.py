"""Lists and removes cache files.

The root may be anything, even a home folder. So only plain files with our own kind of name count,
one level down, in folders with our own kind of name. Links are not followed.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ptxwheel.cache import names

# A lock or a temporary file of this age was left by a process that was killed.
ABANDONED_SECONDS = 3600


class CacheFile(NamedTuple):
    path: str
    size: int
    used: float
    is_entry: bool


class Removal(NamedTuple):
    files: int
    size: int
    failures: list[str]


def _children(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as children:
            return list(children)
    except OSError:
        return []


def _files_in(folder: str) -> Iterator[CacheFile]:
    for child in _children(folder):
        is_entry = bool(names.ENTRY.fullmatch(child.name))
        with suppress(OSError):
            if (is_entry or names.LEFTOVER.fullmatch(child.name)) and child.is_file(follow_symlinks=False):
                status = child.stat(follow_symlinks=False)
                yield CacheFile(child.path, status.st_size, status.st_mtime, is_entry)


def release_folders(root: Path) -> Iterator[str]:
    for child in _children(root):
        with suppress(OSError):
            if names.FOLDER.fullmatch(child.name) and child.is_dir(follow_symlinks=False):
                yield child.path


def scan(root: Path) -> list[CacheFile]:
    """List our files of every release, least recently used first."""
    files = [file for folder in release_folders(root) for file in _files_in(folder)]
    return sorted(files, key=lambda file: file.used)


def _remove(files: Iterable[CacheFile]) -> Removal:
    removed, failures = [], []
    for file in files:
        try:
            os.unlink(file.path)
            removed.append(file)
        except FileNotFoundError:
            pass  # another process is pruning too
        except OSError as error:
            failures.append(str(error))
    for folder in {os.path.dirname(file.path) for file in removed}:
        with suppress(OSError):
            os.rmdir(folder)  # succeeds only if that emptied it
    return Removal(len(removed), sum(file.size for file in removed), failures)


def prune(root: Path, size_limit: int, unused_seconds: float | None = None) -> Removal:
    """Remove abandoned files, entries unused for that long, and the least recently used beyond the limit."""
    now = time.time()
    files = scan(root)
    excess = sum(file.size for file in files if file.is_entry) - size_limit
    unwanted = []
    for file in files:
        age = now - file.used
        if not file.is_entry:
            if age > ABANDONED_SECONDS:
                unwanted.append(file)
        elif excess > 0 or (unused_seconds is not None and age > unused_seconds):
            unwanted.append(file)
            excess -= file.size
    return _remove(unwanted)


def clear(root: Path) -> Removal:
    """Remove all our files. Running processes keep what they have loaded."""
    return _remove(scan(root))
