"""One key's place in the cache: read it, wait for whoever is filling it, fill it."""

import logging
import os
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ptxwheel.cache import names, privacy, upkeep
from ptxwheel.cache.entry import LARGEST_BYTES, DamagedEntryError, Entry, decode, encode
from ptxwheel.cache.locks import locked
from ptxwheel.cache.settings import Settings

log = logging.getLogger("ptxwheel")

# An entry's modification time is its last use, to within this. So nearly every hit only reads.
USE_RESOLUTION_SECONDS = 600

_warnings: dict[object, object] = {}


def _warn_once(subject: object, message: str) -> None:
    first = object()
    if _warnings.setdefault(subject, first) is first:  # one step, so that threads agree
        log.warning("%s", message)


def _open_without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))  # a pipe in an entry's place would hang


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def publish(path: Path, data: bytes) -> None:
    """Put a whole file in a release's folder, or nothing. The checksum stands in for fsync."""
    privacy.make_private_folder(path.parent)
    temporary = names.temporary_path(path)
    try:
        with open(temporary, "xb", opener=_open_privately) as file:
            file.write(data)
            # Some mounts ignore modes, or squash owners; such an entry would never be read.
            privacy.require_private(path, os.fstat(file.fileno()))
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


class Slot:
    """No method raises for a fault of the file system; each root is warned of once."""

    def __init__(
        self, settings: Settings, *, distribution: str, release: str, module: str, machine: str, key: bytes
    ) -> None:
        for problem in settings.problems:
            _warn_once(problem, problem)
        self._settings = settings
        self._key = key
        self._within_root = Path(
            names.folder_name(distribution, release), names.entry_name(module, machine, key)
        )
        self.path = settings.root / self._within_root if settings.root else None

    def entries(self) -> Iterator[Entry]:
        """Yield the sound entries for the key: the writable cache's, then each read-only layer's."""
        for root in filter(None, (self._settings.root, *self._settings.layers)):
            path = root / self._within_root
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
        upkeep.prune(root, self._settings.size_limit)
        return True

    def _read(self, path: Path) -> Entry:
        privacy.require_private_folder(path.parent)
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
