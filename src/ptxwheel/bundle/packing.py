"""How code is stored, several bodies to an xz block: compact PTX without its header, or SPIR-V."""

import hashlib
import itertools
import lzma
from typing import NamedTuple

from ptxwheel.bundle import compact
from ptxwheel.targets import Target, Version, format_version

FILTER = {"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0, "nice_len": 273}
_DECODER_MEMORY = 128 << 20

Body = str | bytes
"""PTX or SPIR-V."""


def with_header(body: str, ptx_version: Version, target: Target) -> str:
    return f".version {format_version(ptx_version)}\n.target {target.sm}\n{body}"


def digest(code: Body) -> str:
    return hashlib.sha256(code.encode() if isinstance(code, str) else code).hexdigest()


class Block(NamedTuple):
    data: bytes
    spans: list[tuple[int, int]]
    """The start and size of each body, once `data` is unpacked."""


def _stored(body: Body) -> bytes:
    if isinstance(body, bytes):
        return body
    return (compact.encode(body) if compact.can_encode(body) else body).encode()


def pack_block(bodies: list[Body]) -> Block:
    stored = list(map(_stored, bodies))
    text, sizes = b"".join(stored), list(map(len, stored))
    data = lzma.compress(text, filters=[{**FILTER, "dict_size": max(len(text), 4096)}])
    return Block(data, list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)))


def unpack_body(block: bytes | memoryview, start: int, size: int) -> bytes:
    """Unpack a block only as far as the end of the body that is wanted."""
    if start < 0 or size < 0:
        raise ValueError("a body has a negative position")
    try:
        unpacked = lzma.LZMADecompressor(lzma.FORMAT_XZ, _DECODER_MEMORY).decompress(block, start + size)
    except lzma.LZMAError as error:
        raise ValueError(f"its code does not unpack: {error}") from None
    return unpacked[start:]
