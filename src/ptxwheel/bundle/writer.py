"""Writes the format that `ptxwheel.bundle` reads."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ptxwheel.bundle import packing, reader
from ptxwheel.bundle.manifest import ModuleInfo
from ptxwheel.bundle.outline import Outline, choices_of, outline_of
from ptxwheel.bundle.parts import Part
from ptxwheel.errors import BundleError
from ptxwheel.ptx.cuts import ANALYSIS, Choices
from ptxwheel.targets import Target

# A load unpacks half a block on average. Larger blocks would shrink the wheel a little and slow each load.
_BLOCK_BYTES = 8 << 20


class ShippedModule(NamedTuple):
    """One module on one target. The writer fills in `info.digest` and `info.ptx_bytes`."""

    target: Target
    info: ModuleInfo
    body: packing.Body
    """The PTX after its `.version` and `.target` lines, or the SPIR-V."""
    family: str = ""
    """Only bodies of one family, such as one source file, share a block."""
    source_lines: bytes = b""
    """An encoded `SourceLines`, for PTX that lacks line information of its own."""
    is_addon: bool = False


class _Divided(NamedTuple):
    items: list[packing.Item]
    findings: tuple[object, ...]
    """What its table holds after the rows."""
    family: str


def write_bundle(
    entries: Iterable[ShippedModule],
    *,
    kernel: str,
    package: str,
    distribution: str,
    release: str,
    interface: str | None = None,
    sources: Mapping[str, Any] | None = None,
    outline: Callable[[str, Choices], Outline] = outline_of,
    pack_blocks: Callable[[list[list[packing.Item]]], Iterable[packing.Block]] | None = None,
) -> bytes:
    """The bytes of a bundle.

    `outline` must do as `outline_of`, and `pack_blocks` must give `packing.pack_block` of each group. A
    caller uses them to add a cache or threads.
    """
    entries = list(entries)
    bodies: dict[object, _Divided] = {}
    for entry in entries:
        if (key := _key(entry)) not in bodies:
            bodies[key] = _divide(entry, outline)
    tables = [_Divided([each.source_lines], (), each.family) for each in entries if each.source_lines]
    groups = list(_group([*bodies.values(), *tables]))
    blocks = pack_blocks(groups) if pack_blocks else map(packing.pack_block, groups)
    payload = bytearray()

    def append(data: bytes) -> tuple[int, int]:
        payload.extend(data)
        return len(payload) - len(data), len(data)

    block_spans = []
    places = {}
    for number, (items, block) in enumerate(zip(groups, blocks, strict=True)):
        _check_size(f"A block of kernel {kernel!r}", sum(block.spans[-1]), reader.MAX_BLOCK_BYTES)
        block_spans.append(append(block.data))
        places.update({item: (number, *span) for item, span in zip(items, block.spans, strict=True)})

    def locate(body: _Divided) -> dict[str, object]:
        if not (parts := [item for item in body.items if isinstance(item, Part)]):
            return {"body": places[body.items[0]]}
        table = [(*places[part], part.checksum, part.text.count(b"\n")) for part in parts]
        return {"parts": append(_pack_json([table, *body.findings]))}

    locations = {key: locate(body) for key, body in bodies.items()}
    manifests: dict[Target, list[dict[str, Any]]] = {}
    addons: dict[Target, list[dict[str, Any]]] = {}
    for entry in entries:
        target, info, body, _, source_lines, is_addon = entry
        code = packing.with_header(body, info.ptx_version, target) if isinstance(body, str) else body
        _check_size(f"Module {info.name!r}", len(code), reader.MAX_MODULE_BYTES)
        info = info._replace(digest=packing.digest(code), ptx_bytes=len(code))
        lines = {"source_lines": places[source_lines]} if source_lines else {}
        record = info.to_json() | locations[_key(entry)] | lines
        (addons if is_addon else manifests).setdefault(target, []).append(record)

    index = {
        "kernel": kernel,
        "package": package,
        "distribution": distribution,
        "release": release,
        "interface": interface,
        "sources": sources,
        "analysis": ANALYSIS,
        "blocks": block_spans,
        "manifests": {str(target): append(_pack_json(manifests[target])) for target in sorted(manifests)},
    }
    if addons:
        index["addons"] = {str(target): append(_pack_json(addons[target])) for target in sorted(addons)}
    packed_index = _pack_json(index)
    size = reader.HEADER.size + len(packed_index) + len(payload)
    _check_size(f"The bundle of kernel {kernel!r}", size, reader.MAX_FILE_BYTES)
    return reader.HEADER.pack(reader.MAGIC, reader.FORMAT, len(packed_index), size) + packed_index + payload


def _key(entry: ShippedModule) -> object:
    return entry.body, repr(choices_of(entry.info.constants))


def _divide(entry: ShippedModule, outline: Callable[[str, Choices], Outline]) -> _Divided:
    if isinstance(entry.body, bytes):
        return _Divided([entry.body], (), entry.family)
    found = outline(entry.body, choices_of(entry.info.constants))
    return _Divided([*found.divide(entry.body)], (found.kernels, found.entry_registers), entry.family)


def _group(bodies: Iterable[_Divided]) -> Iterator[list[packing.Item]]:
    families: dict[object, list[packing.Item]] = {}
    for item, family in {item: body.family for body in bodies for item in body.items}.items():
        families.setdefault((family, type(item)), []).append(item)
    for items in families.values():
        total = sum(map(_size, items))
        share = total / (total // _BLOCK_BYTES + 1)  # so that the last block is not a small one
        group: list[packing.Item] = []
        size = 0
        # Sorting by length puts similar items, such as the fp16 and bf16 forms of a function, together.
        for item in sorted(items, key=_size):
            if size > share:
                yield group
                group, size = [], 0
            group.append(item)
            size += _size(item)
        yield group


def _size(item: packing.Item) -> int:
    return len(item.text if isinstance(item, Part) else item)


def _pack_json(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":")).encode()
    _check_size("A manifest", len(text), reader.MAX_MANIFEST_BYTES)
    return zlib.compress(text, 9)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BundleError(f"{what} takes {size} bytes, past the limit of {limit >> 20} MiB. Split it.")
