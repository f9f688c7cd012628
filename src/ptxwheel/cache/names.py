"""Names inside a cache root: short, legal on Windows, and unlike anybody else's files."""

import hashlib
import os
import re
from pathlib import Path

FOLDER = re.compile(r"[\w-]{1,24}-[\w.-]{1,20}-[0-9a-f]{8}", re.ASCII)
ENTRY = re.compile(r"[\w-]{1,40}-sm_\d+[af]?-[0-9a-f]{32}\.ptxcubin", re.ASCII)
LEFTOVER = re.compile(ENTRY.pattern + r"\.(lock|[0-9a-f]{8}\.(tmp|dll|dll\.[0-9a-f]{8}\.tmp))", re.ASCII)


def _plain(text: str, length: int, also: str = "") -> str:
    return re.sub(rf"[^\w{also}-]", "_", text, flags=re.ASCII)[:length] or "_"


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
