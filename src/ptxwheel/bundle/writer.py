"""Writes the format that `ptxwheel.bundle` reads."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ptxwheel.bundle import compact, packing, reader
from ptxwheel.bundle.manifest import ModuleInfo
from ptxwheel.errors import BundleError
from ptxwheel.targets import Target

# A load unpacks half a block on average. Larger blocks would shrink the wheel a little and slow each load.
_BLOCK_BYTES = 12 << 20


class ShippedModule(NamedTuple):
    """One module on one target. The writer fills in `info.digest` and `info.ptx_bytes`."""

    target: Target
    info: ModuleInfo
    body: packing.Body
    """The PTX after its `.version` and `.target` lines, or the SPIR-V."""
    family: str = ""
    """Only bodies of one family, such as one source file, share a block."""


def write_bundle(
    entries: Iterable[ShippedModule],
    *,
    kernel: str,
    package: str,
    distribution: str,
    release: str,
    interface: str | None = None,
    sources: Mapping[str, Any] | None = None,
    pack_blocks: Callable[[list[list[packing.Body]]], Iterable[packing.Block]] | None = None,
) -> bytes:
    """The bytes of a bundle.

    `pack_blocks` must give `packing.pack_block` of each group. A caller uses it to add a cache or threads.
    """
    entries = list(entries)
    groups = list(_group_bodies(entries))
    blocks = pack_blocks(groups) if pack_blocks else map(packing.pack_block, groups)
    payload = bytearray()

    def append(data: bytes) -> tuple[int, int]:
        payload.extend(data)
        return len(payload) - len(data), len(data)

    block_spans = []
    places = {}
    for number, (bodies, block) in enumerate(zip(groups, blocks, strict=True)):
        block_spans.append(append(block.data))
        places.update({body: (number, *span) for body, span in zip(bodies, block.spans, strict=True)})

    manifests: dict[Target, list[dict[str, Any]]] = {}
    for target, info, body, _ in entries:
        code = packing.with_header(body, info.ptx_version, target) if isinstance(body, str) else body
        info = info._replace(digest=packing.digest(code), ptx_bytes=len(code))
        _, start, size = place = places[body]
        _check_size(f"Module {info.name!r}", max(start + size, len(code)), reader.MAX_BLOCK_BYTES)
        record = {
            **info.to_json(),
            "body": place,
            "compact": isinstance(body, str) and compact.can_encode(body),
        }
        manifests.setdefault(target, []).append(record)

    index = {
        "kernel": kernel,
        "package": package,
        "distribution": distribution,
        "release": release,
        "interface": interface,
        "sources": sources,
        "blocks": block_spans,
        "manifests": {str(target): append(_pack_json(manifests[target])) for target in sorted(manifests)},
    }
    packed_index = _pack_json(index)
    size = reader.HEADER.size + len(packed_index) + len(payload)
    _check_size(f"The bundle of kernel {kernel!r}", size, reader.MAX_FILE_BYTES)
    return reader.HEADER.pack(reader.MAGIC, reader.FORMAT, len(packed_index), size) + packed_index + payload


def _group_bodies(entries: list[ShippedModule]) -> Iterator[list[packing.Body]]:
    families: dict[str, list[packing.Body]] = {}
    for body, family in {entry.body: entry.family for entry in entries}.items():
        families.setdefault(family, []).append(body)
    for bodies in families.values():
        group: list[packing.Body] = []
        size = 0
        # Sorting by length puts similar bodies, such as the fp16 and bf16 forms of a module, together.
        for body in sorted(bodies, key=len):
            if group and size + len(body) > _BLOCK_BYTES:
                yield group
                group, size = [], 0
            group.append(body)
            size += len(body)
        yield group


def _pack_json(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    _check_size("A manifest", len(text), reader.MAX_MANIFEST_BYTES)
    return zlib.compress(text, 9)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BundleError(f"{what} takes {size} bytes, past the limit of {limit >> 20} MiB. Split it.")
