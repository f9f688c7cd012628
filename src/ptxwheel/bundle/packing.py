"""How code is stored, several items to an xz block: the parts of PTX, SPIR-V, or tables of source lines."""

import hashlib
import itertools
import lzma
from collections.abc import Sequence
from typing import NamedTuple

from ptxwheel.bundle import parts
from ptxwheel.targets import Target, Version, format_version

FILTER = {"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0, "nice_len": 273}
_DECODER_MEMORY = 128 << 20

Body = str | bytes
"""PTX or SPIR-V."""
Item = parts.Part | bytes


def with_header(body: str, ptx_version: Version, target: Target) -> str:
    return f".version {format_version(ptx_version)}\n.target {target.sm}\n{body}"


def digest(code: Body) -> str:
    return hashlib.sha256(code.encode() if isinstance(code, str) else code).hexdigest()


class Block(NamedTuple):
    data: bytes
    spans: list[tuple[int, int]]
    """The start and size of each item, once `data` is unpacked."""


def pack_block(items: Sequence[Item]) -> Block:
    """The items are all of one kind."""
    shaders = [item for item in items if isinstance(item, bytes)]
    stored = [b"", *shaders] if shaders else parts.encode(i for i in items if isinstance(i, parts.Part))
    text, sizes = b"".join(stored), list(map(len, stored))
    data = lzma.compress(text, filters=[{**FILTER, "dict_size": max(len(text), 4096)}])
    return Block(data, list(zip(itertools.accumulate(sizes), sizes[1:], strict=False)))


def unpack(block: bytes | memoryview, size: int) -> bytes:
    """Unpack a block only as far as is wanted."""
    if size < 0:
        raise ValueError("its code has a negative position")
    try:
        return lzma.LZMADecompressor(lzma.FORMAT_XZ, _DECODER_MEMORY).decompress(block, size)
    except lzma.LZMAError as error:
        raise ValueError(f"its code does not unpack: {error}") from None
