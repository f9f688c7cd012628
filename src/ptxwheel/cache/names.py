"""Names inside a cache root: short, legal on Windows, and unlike anybody else's files."""

import hashlib
import os
from pathlib import Path


def _plain(text: str, length: int, also: str = "") -> str:
    kept = (c if (c.isascii() and c.isalnum()) or c in f"-{also}" else "_" for c in text[:length])
    return "".join(kept) or "_"


def folder_name(distribution: str, release: str, user: int | None = None) -> str:
    """Name a release's folder. `user` gives that user's own, for when the usual one is somebody else's."""
    # The digest keeps apart releases whose shortened names are equal, or differ only in case.
    subject = f"{distribution}\n{release}" + ("" if user is None else f"\n{user}")
    digest = hashlib.sha256(subject.encode()).hexdigest()
    return f"{_plain(distribution, 24)}-{_plain(release, 20, also='.')}-{digest[:8]}"


def entry_name(module: str, machine: str, key: bytes) -> str:
    return f"{_plain(module, 40)}-{machine}-{key[:16].hex()}.ptxcubin"


def lock_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.lock")


def library_path(entry: Path, digest: bytes) -> Path:
    """Name the copy of an entry's shared library that Windows loads. It is made again whenever it is gone."""
    return entry.with_name(f"{entry.name}.{digest[:4].hex()}.dll")


def temporary_path(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.{os.urandom(4).hex()}.tmp")
