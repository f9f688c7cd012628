"""Reads and writes tuning tables. What cannot be used is skipped: it never fails a call, and is never lost.

An entry only chooses among tiles that can run the call, so one from another release or an edit is safe.
An add-on module also needs a seal, which launch/seals.py checks.
"""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ptxwheel import cache, environment
from ptxwheel.bundle.atomic import write_atomically
from ptxwheel.cache import privacy
from ptxwheel.cache.locks import locked
from ptxwheel.fattn.planning.overrides import Winner
from ptxwheel.fattn.planning.summary import CallKind
from ptxwheel.loader.kernel import Kernel
from ptxwheel.logs import log

_LOCK_SECONDS = 60

FORMAT = 1
FOLDER = "fattn-tuning"
DEFAULTS = Path(__file__).with_name("default_tables")
_LARGEST_FILE = 16 << 20
_LARGEST_NUMBER = 2**31

_Record = TypeVar("_Record", CallKind, Winner)


class _Contents(NamedTuple):
    entries: list[Any]  # as they are in the file, even those that are not valid
    problem: str | None = None  # why the file may hold more than these


def load_table(kernel: Kernel) -> dict[CallKind, Winner]:
    """Join the tables for the kernel's GPU. The cache root's entries win, then the layers', then ours."""
    return {} if kernel.device is None or environment.TUNING.read() is False else _joined_tables(kernel)


def _joined_tables(kernel: Kernel) -> dict[CallKind, Winner]:
    settings, identity = cache.Settings.from_environment(), _identity(kernel)
    roots = [root for root in (*reversed(settings.layers), settings.root) if root]
    shipped = _load(DEFAULTS / _file_name(identity), identity, is_shipped=True)
    table = {kind: winner._replace(seal="") for kind, winner in shipped.items()}  # no user's GPU passed it
    for root in roots:
        table |= _load(root / FOLDER / _file_name(identity), identity)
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
    """Add or replace one entry, and keep the others. A file that cannot be read whole is kept as a copy."""
    path, identity = prepare_path(kernel), _identity(kernel)
    # Several GPUs of one model may be tuned at once.
    with locked(path.with_suffix(".lock"), _LOCK_SECONDS, lambda: False):
        entries, problem = _read(path, identity)
        if problem:
            copy = path.rename(path.with_suffix(f".{os.urandom(4).hex()}.old"))
            log.warning("The tuning table %s is kept as %s, because %s.", path, copy.name, problem)
        kept = [entry for entry in entries if _record(CallKind, entry) != kind]
        kept.append(kind._asdict() | {name: value for name, value in winner._asdict().items() if value != ""})
        kept.sort(key=lambda entry: _record(CallKind, entry) or ())
        lines = ",\n".join(map(json.dumps, kept))  # one entry to a line, so that damage costs only that line
        write_atomically(
            path, f'{json.dumps(identity)[:-1]}, "entries": [\n{lines}\n]}}\n'.encode(), mode=0o600
        )


def break_seals(kernel: Kernel, module: str) -> None:
    """After an add-on has failed. An entry of a read-only cache is hidden by one of ours."""
    for kind, winner in _joined_tables(kernel).items():
        if winner.module == module and winner.seal:
            store(kernel, kind, winner._replace(seal=""))


def _identity(kernel: Kernel) -> dict[str, Any]:
    device = kernel.properties
    return {
        "format": FORMAT,
        "gpu": device.name,
        "multiprocessors": device.multiprocessors,
        "target": kernel.target,
    }


def _file_name(identity: dict[str, Any]) -> str:
    gpu = re.sub(r"[^A-Za-z0-9]+", "_", identity["gpu"])[:64]
    return f"{gpu}-{identity['multiprocessors']}-{identity['target']}.json"


def _load(path: Path, identity: dict[str, Any], is_shipped: bool = False) -> dict[CallKind, Winner]:
    entries, problem = _read(path, identity, is_shipped)
    table = {}
    for entry in entries:
        kind, winner = _record(CallKind, entry), _record(Winner, entry)
        if kind and winner:
            table[kind] = winner
        else:
            problem = problem or f"this entry lacks a field, or has a wrong value: {json.dumps(entry)[:400]}"
    if problem:
        log.warning(
            "The tuning table %s is %s, because %s.", path, "used in part" if table else "ignored", problem
        )
    return table


def _read(path: Path, identity: dict[str, Any], is_shipped: bool = False) -> _Contents:
    try:
        status = path.stat()
        if not is_shipped:
            privacy.require_private(path, status)
            privacy.require_private_folder(path.parent)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE:
            return _Contents([], "it is not a file of a table's size")
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return _Contents([])
    except OSError as error:
        return _Contents([], str(error))

    content, problem = _parse(data), None
    if not (isinstance(content, dict) and isinstance(content.get("entries"), list)):
        head, *lines = data.splitlines() or [b""]
        whole = [_parse(line.strip().rstrip(b",")) for line in lines]
        content = _parse(head + b"]}")
        content = content if isinstance(content, dict) else {}
        content["entries"], problem = [each for each in whole if isinstance(each, dict)], "it is damaged"
    for name, wanted in identity.items():
        if content.get(name, wanted) != wanted:
            return _Contents([], f"its {name} is {str(content[name])[:80]}, not {wanted}")
    return _Contents(content["entries"], problem)


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _record(kind: type[_Record], entry: Any) -> _Record | None:
    entry = kind._field_defaults | (entry if isinstance(entry, dict) else {})
    for name, field_type in kind.__annotations__.items():
        value: Any = entry.get(name)
        if type(value) is not field_type or (field_type is int and not 0 <= value <= _LARGEST_NUMBER):
            return None
    return kind._make(entry[name] for name in kind._fields)
