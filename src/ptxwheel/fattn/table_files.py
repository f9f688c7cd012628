"""Reads and writes tuning tables. A table that cannot be used is ignored, and never fails a call."""

import hashlib
import json
import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from ptxwheel import cache, environment
from ptxwheel.bundle.atomic import write_atomically
from ptxwheel.cache import privacy
from ptxwheel.fattn.planning.tuned import CallKind, Table, Winner
from ptxwheel.loader.kernel import Kernel

log = logging.getLogger("ptxwheel")

FORMAT = 1
FOLDER = "fattn-tuning"
DEFAULTS = Path(__file__).with_name("default_tables")
_LARGEST_FILE = 16 << 20
_LARGEST_NUMBER = 2**31

_Record = TypeVar("_Record", CallKind, Winner)


class _ForeignTableError(ValueError):
    pass


def load_table(kernel: Kernel) -> dict[CallKind, Winner]:
    """Join the tables for the kernel's GPU. The cache root's entries win, then the layers', then ours."""
    table: dict[CallKind, Winner] = {}
    if kernel.device is None or environment.TUNING.read() is False:
        return table
    settings, identity = cache.Settings.from_environment(), _identity(kernel)
    roots = [root for root in (*reversed(settings.layers), settings.root) if root]
    # A table that ships with the package belongs to whichever release it is in.
    table |= _read(DEFAULTS / _file_name(identity), {**identity, "release": None}, is_shipped=True)
    for root in roots:
        table |= _read(root / FOLDER / _file_name(identity), identity)
    return table


def prepare_path(kernel: Kernel) -> Path:
    """Make the folder for this GPU's table and return the table's path. Raises OSError if it is unusable."""
    settings = cache.Settings.from_environment()
    try:
        if settings.root is None:
            raise OSError("there is no cache folder")
        folder = settings.root / FOLDER
        privacy.make_private_folder(folder)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(f"{folder} is not writable")
    except OSError as error:
        raise OSError(f"A tuning table cannot be stored: {error}. Set PTXWHEEL_CACHE_DIR.") from error
    return folder / _file_name(_identity(kernel))


def store(kernel: Kernel, kind: CallKind, winner: Winner) -> None:
    """Add or replace one entry, and keep the others."""
    path, identity = prepare_path(kernel), _identity(kernel)
    table = _read(path, identity) | {kind: winner}
    write_atomically(path, _encode(table, identity), mode=0o600)


def _identity(kernel: Kernel) -> dict[str, Any]:
    device = kernel.properties
    return {
        "format": FORMAT,
        "gpu": device.name,
        "multiprocessors": device.multiprocessors,
        "target": kernel.target,
        "release": kernel.bundle.release,
    }


def _file_name(identity: dict[str, Any]) -> str:
    gpu = re.sub(r"[^A-Za-z0-9]+", "_", identity["gpu"])[:64]
    return f"{gpu}-{identity['multiprocessors']}-{identity['target']}.json"


def _checksum(entries: object) -> str:
    return hashlib.sha256(json.dumps(entries, sort_keys=True).encode()).hexdigest()


def _encode(table: Table, identity: dict[str, Any]) -> bytes:
    entries = [kind._asdict() | winner._asdict() for kind, winner in sorted(table.items())]
    head = json.dumps(identity | {"sha256": _checksum(entries)})[:-1]
    lines = ",\n".join(map(json.dumps, entries))  # one entry to a line, so that tables compare well
    return f'{head}, "entries": [\n{lines}\n]}}\n'.encode()


def _read(path: Path, identity: dict[str, Any], is_shipped: bool = False) -> dict[CallKind, Winner]:
    try:
        status = path.stat()
        if not is_shipped:
            privacy.require_private(path, status)
            privacy.require_private_folder(path.parent)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            raise ValueError("it is not a file of a table's size")
        return dict(_decode(json.loads(path.read_bytes()), identity))
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, _ForeignTableError) as error:
        log.warning("The tuning table %s is ignored: %s. `ptxwheel tune` makes a new one.", path, error)
    except (ValueError, KeyError, TypeError, RecursionError):
        log.warning("The tuning table %s is ignored: it is damaged. `ptxwheel tune` makes a new one.", path)
    return {}


def _decode(content: Any, identity: dict[str, Any]) -> Iterator[tuple[CallKind, Winner]]:
    for name, wanted in identity.items():
        if wanted is not None and content[name] != wanted:
            raise _ForeignTableError(f"its {name} is {str(content[name])[:80]}, not {wanted}")
    if content["sha256"] != _checksum(content["entries"]):
        raise ValueError("wrong checksum")
    for entry in content["entries"]:
        yield _record(CallKind, entry), _record(Winner, entry)


def _record(kind: type[_Record], entry: Any) -> _Record:
    for name, field_type in kind.__annotations__.items():
        value = entry[name]
        if type(value) is not field_type or (field_type is int and not 0 <= value <= _LARGEST_NUMBER):
            raise ValueError(name)
    return kind._make(entry[name] for name in kind._fields)
