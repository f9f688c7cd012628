"""Reads and stores the entry of one key, and waits for another process that is making it.

What only a miss needs is imported at the miss.
"""

import functools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ptxwheel.cache import names, privacy
from ptxwheel.cache.entry import LARGEST_BYTES, DamagedEntryError, Entry, decode, encode
from ptxwheel.cache.settings import Settings
from ptxwheel.logs import log

# An entry's modification time is its last use, to within this long, so that most hits only read.
USE_RESOLUTION_SECONDS = 600

_warnings: dict[object, object] = {}


def _warn_once(subject: object, message: str) -> None:
    first = object()
    if _warnings.setdefault(subject, first) is first:  # one step, so that threads agree
        log.warning("%s", message)


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))  # a pipe in an entry's place would hang


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def publish(path: Path, data: bytes) -> None:
    """Write a file into a release's folder atomically. It needs no fsync, as its checksum shows damage."""
    from ptxwheel.bundle.atomic import write_atomically

    privacy.make_private_folder(path.parent)
    # Some mounts ignore modes or squash owners, and such an entry would never be read.
    check = functools.partial(privacy.require_private, path)
    write_atomically(path, data, mode=0o600, temporary=names.temporary_path(path), check=check)


def _is_unfit_for_writing(folder: Path) -> bool:
    """Whether a release's folder is another user's, or is a link, which clean-up would not follow."""
    try:
        status = folder.lstat()
        return stat.S_ISLNK(status.st_mode) or privacy.is_another_users(folder, status)
    except OSError:
        return False  # it is absent, or else using it will report the fault


def _is_published_by_root(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == 0 and bool(status.st_mode & stat.S_IXOTH)


class Slot:
    """No method raises for a fault of the file system. Instead, there is one warning for each root."""

    def __init__(
        self, settings: Settings, *, distribution: str, release: str, module: str, machine: str, key: bytes
    ) -> None:
        for problem in settings.problems:
            _warn_once(problem, problem)
        self._settings = settings
        self._key = key
        self._name = names.entry_name(module, machine, key)
        self._folder = names.folder_name(distribution, release)
        self._own_folder = names.folder_name(distribution, release, privacy.user_id())

    @functools.cached_property
    def path(self) -> Path | None:
        """Where the entry is stored; None if there is no writable root."""
        if (root := self._settings.root) is None:
            return None
        folder = self._own_folder if _is_unfit_for_writing(root / self._folder) else self._folder
        return root / folder / self._name

    def _places(self) -> Iterator[Path]:
        if self.path is not None:
            yield self.path
            root = self.path.parent.parent
            if self.path.parent.name == self._folder:
                yield root / self._own_folder / self._name  # from when the usual folder was unfit
            elif _is_published_by_root(root / self._folder):
                yield root / self._folder / self._name
        for layer in self._settings.layers:
            yield layer / self._folder / self._name

    def entries(self) -> Iterator[Entry]:
        """Yield the sound entries for the key: the writable cache's, then each read-only layer's."""
        for path in self._places():
            root = path.parent.parent
            try:
                yield self._read(path)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except DamagedEntryError as error:
                log.info("ignoring the cache entry %s: %s", path, error)
            except OSError as error:
                _warn_once(root, f"not reading the cache at {root}: {error}")

    def turn(self) -> AbstractContextManager[None]:
        """Wait, for a bounded time, until no other process is filling the slot or one has filled it."""
        from ptxwheel.cache.locks import locked

        path = self.path
        if path is None:
            return nullcontext()
        try:
            privacy.make_private_folder(path.parent)
        except OSError:
            return nullcontext()  # `store` will say so, if anything is to be stored
        before = _identity(path)
        return locked(names.lock_path(path), self._settings.lock_seconds, lambda: _identity(path) != before)

    def store(self, entry: Entry) -> bool:
        """Publish the entry and trim the cache to its limit; return whether it was published."""
        from ptxwheel.cache import upkeep

        if self.path is None:
            return False
        root = self.path.parent.parent
        data = encode(self._key, entry)
        try:
            try:
                publish(self.path, data)
            except FileNotFoundError:  # another process has just cleared the folder away
                publish(self.path, data)
        except OSError as error:
            _warn_once(
                root,
                f"cannot write to the cache at {root}: {error}. Modules still load, but every process "
                "assembles its own. Set PTXWHEEL_CACHE_DIR to a writable folder of your own.",
            )
            return False
        if failures := upkeep.prune(root, self._settings.size_limit).failures:
            _warn_once(root, f"cannot keep the cache at {root} within its size limit: {failures[0]}")
        return True

    def _read(self, path: Path) -> Entry:
        privacy.require_private_folder(path.parent)
        if path == self.path and path.is_symlink():
            raise DamagedEntryError("it is a link, which clean-up would not count or remove")
        with open(path, "rb", buffering=0, opener=_open_without_blocking) as file:
            status = os.fstat(file.fileno())  # of the open file, which nobody can swap any more
            privacy.require_private(path, status)
            if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST_BYTES:
                raise DamagedEntryError("it is not a plain file of a likely size")
            entry = decode(self._key, file.readall())
        if path == self.path and time.time() - status.st_mtime > USE_RESOLUTION_SECONDS:
            with suppress(OSError):
                os.utime(path)
        return entry
