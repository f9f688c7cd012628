"""Tests whether the cache can be written, locked and read, for `ptxwheel doctor`."""

import os
from contextlib import suppress
from pathlib import Path

from ptxwheel.cache import locks, names, privacy, upkeep
from ptxwheel.cache.slot import publish


def write_fault(root: Path) -> str | None:
    """Say why an entry cannot be stored, if so. The root is created, and nothing is left in it."""
    key = os.urandom(32)
    path = root / names.folder_name("doctor", key.hex()) / names.entry_name("trial", "sm_0", key)
    try:
        publish(path, bytes(4096))
        path.unlink()
    except OSError as error:
        return str(error)
    finally:
        with suppress(OSError):
            path.parent.rmdir()
    return None


def lock_fault(root: Path) -> str | None:
    """Say why files in the root cannot be locked, if so."""
    try:
        locks.try_out(root / f"doctor-{os.urandom(8).hex()}.lock")
    except OSError as error:
        return str(error)
    return None


def read_fault(root: Path) -> str | None:
    """Say why a root, or some entry in it, would not be read, if so."""
    try:
        privacy.require_private_root(root)
        folders, files, failures = upkeep.scan(root)
        if failures:
            return failures[0]
        for folder in folders:
            privacy.require_private_folder(folder)
        for file in files:
            with suppress(FileNotFoundError), open(file.path, "rb") as opened:
                privacy.require_private(Path(file.path), os.fstat(opened.fileno()))
    except OSError as error:
        return str(error)
    return None
