"""The bytes of one cache entry. docs/internals/formats.md gives the layout."""

import hashlib
import json
import struct
from typing import NamedTuple

MAGIC = b"PTXWCUBN"
FORMAT_VERSION = 1
LARGEST_BYTES = 1 << 30

_PREFIX = struct.Struct("<8sI32s")  # magic, format version, SHA-256 of all that follows
_HEADER = struct.Struct("<32sI")  # key, length of the JSON record


class DamagedEntryError(Exception):
    """The bytes are not a whole entry for the key."""


class Entry(NamedTuple):
    """A cubin, and the name and CUDA release of the assembler that made it."""

    cubin: bytes
    assembler: str
    cuda: tuple[int, int]


def encode(key: bytes, entry: Entry) -> bytes:
    record = json.dumps({"assembler": entry.assembler, "cuda": entry.cuda}).encode()
    body = _HEADER.pack(key, len(record)) + record + entry.cubin
    return _PREFIX.pack(MAGIC, FORMAT_VERSION, hashlib.sha256(body).digest()) + body


def decode(key: bytes, data: bytes) -> Entry:
    record_start = _PREFIX.size + _HEADER.size
    if len(data) < record_start:
        raise DamagedEntryError(f"it has only {len(data)} bytes")
    magic, version, checksum = _PREFIX.unpack_from(data)
    if (magic, version) != (MAGIC, FORMAT_VERSION):
        raise DamagedEntryError(f"it does not start like an entry of format {FORMAT_VERSION}")
    if hashlib.sha256(memoryview(data)[_PREFIX.size :]).digest() != checksum:
        raise DamagedEntryError("its checksum is wrong")
    stored_key, record_length = _HEADER.unpack_from(data, _PREFIX.size)
    if stored_key != key:
        raise DamagedEntryError("it holds another module")
    cubin_start = record_start + record_length
    if cubin_start >= len(data):
        raise DamagedEntryError("it holds no code")
    try:
        record = json.loads(data[record_start:cubin_start])
        major, minor = record["cuda"]
        return Entry(data[cubin_start:], str(record["assembler"]), (int(major), int(minor)))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DamagedEntryError(f"its record is unreadable ({error!r})") from error
