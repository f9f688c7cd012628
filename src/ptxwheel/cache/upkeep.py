"""Lists and removes cache files.

The root may hold other things, and may even be a home folder. So a file only counts if it is named like one
of ours and lies directly in a folder that is named like one of ours. Links are not followed.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ptxwheel.cache import privacy

# What `names` makes. Nothing else is ever counted or removed.
_FOLDER = re.compile(r"[\w-]{1,24}-[\w.-]{1,20}-[0-9a-f]{8}", re.ASCII)
_ENTRY = re.compile(r"[\w-]{1,40}-sm_\d+[af]?-[0-9a-f]{32}\.ptxcubin", re.ASCII)
_LEFTOVER = re.compile(_ENTRY.pattern + r"\.(lock|[0-9a-f]{8}\.(tmp|dll|dll\.[0-9a-f]{8}\.tmp))", re.ASCII)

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


class Listing(NamedTuple):
    folders: list[Path]
    files: list[CacheFile]  # least recently used first
    failures: list[str]


@contextmanager
def _noting_failures(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        pass  # it was never made, or another process has just removed it
    except OSError as error:
        failures.append(str(error))


def _children(folder: Path, failures: list[str]) -> list[os.DirEntry[str]]:
    with _noting_failures(failures), os.scandir(folder) as children:
        return list(children)
    return []


def _is_release_folder(child: os.DirEntry[str]) -> bool:
    if not (_FOLDER.fullmatch(child.name) and child.is_dir(follow_symlinks=False)):
        return False
    # In a shared root, each user looks after their own folders, and root after everyone's.
    return privacy.user_id() == 0 or not privacy.is_another_users(Path(child), child.stat())


def scan(root: Path) -> Listing:
    """List our folders and files of every release, and what could not be read."""
    folders, files, failures = listing = Listing([], [], [])
    for child in _children(root, failures):
        with _noting_failures(failures):
            if _is_release_folder(child):
                folders.append(Path(child))
    for folder in folders:
        for child in _children(folder, failures):
            is_entry = bool(_ENTRY.fullmatch(child.name))
            if is_entry or _LEFTOVER.fullmatch(child.name):
                with _noting_failures(failures):
                    status = child.stat(follow_symlinks=False)
                    if stat.S_ISREG(status.st_mode):
                        files.append(CacheFile(child.path, status.st_size, status.st_mtime, is_entry))
    files.sort(key=lambda file: file.used)
    return listing


def _remove(files: Iterable[CacheFile], failures: list[str]) -> Removal:
    removed = []
    for file in files:
        with _noting_failures(failures):
            os.unlink(file.path)
            removed.append(file)
    for folder in {os.path.dirname(file.path) for file in removed}:
        with suppress(OSError):
            os.rmdir(folder)  # succeeds only if that emptied it
    return Removal(len(removed), sum(file.size for file in removed), failures)


def _is_library_of_an_entry(path: str) -> bool:
    """A process may have it loaded, and Windows would then refuse to remove it."""
    return path.endswith(".dll") and os.path.exists(path.rsplit(".", 2)[0])


def prune(root: Path, size_limit: int, unused_seconds: float | None = None) -> Removal:
    """Remove abandoned files, entries unused for that long, and the least recently used beyond the limit."""
    now = time.time()
    _, files, failures = scan(root)
    excess = sum(file.size for file in files if file.is_entry) - size_limit
    unwanted = []
    for file in files:
        age = now - file.used
        if not file.is_entry:
            if age > ABANDONED_SECONDS and not _is_library_of_an_entry(file.path):
                unwanted.append(file)
        elif excess > 0 or (unused_seconds is not None and age > unused_seconds):
            unwanted.append(file)
            excess -= file.size
    return _remove(unwanted, failures)


def clear(root: Path) -> Removal:
    """Remove all our files. Running processes keep what they have loaded."""
    _, files, failures = scan(root)
    return _remove(files, failures)
