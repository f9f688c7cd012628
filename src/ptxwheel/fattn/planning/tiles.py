"""The ways in which a device can launch the attention modules. Every size comes from a module's exports."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning.architectures import architecture_of

Exports = Mapping[str, Mapping[str, int]]
"""Each module's exported sizes, by its name."""

FAMILIES = ("simt", "decode", "prefill", "wgmma", "tcgen05", "matrix")
TYPE_LABELS = {"float16": "f16", "bfloat16": "bf16"}
_MOST_REGISTERS = 256  # of one thread


class Tile(NamedTuple):
    """One way to launch one module."""

    family: str
    module: str
    rows: int
    keys: int
    v_size: int
    threads: int
    shared_bytes: int
    residents: int  # blocks that run at once on a multiprocessor, counting only as many as are useful
    slots: int = 2  # the depth of the pipeline of K and V tiles
    output_box_rows: int = 0  # of a TMA store, or 0 if the module has none
    takes_mask: bool = True
    constants: tuple[tuple[str, int], ...] = ()  # that give a shader this shape
    qk_size: int = 0  # 0 if the module takes any
    query_box_rows: int = 0  # of a TMA load of Q, or 0 if one fills the tile
    blocks: int = 1  # that share its rows, as a cluster

    @property
    def uses_tma(self) -> bool:
        """These families also have persistent blocks."""
        return self.family in ("wgmma", "tcgen05")

    @property
    def resident_warps(self) -> int:
        return self.residents * self.threads // 32


def available_tiles(
    exports: Exports, device: Device, features: Features, qk_size: int, v_size: int
) -> list[Tile]:
    """Every launch that fits the device, of each family's narrowest modules that take these heads."""
    dtype = features.dtype
    tiles: list[Tile] = []
    for family in ("decode", "prefill", "wgmma"):
        # The wgmma modules learn of dropout from a constant.
        prefix = "" if family == "wgmma" and features.dropout else features.module_prefix
        widths = {
            name: sizes["qk_size"] + sizes["v_size"]
            for name, sizes in named(exports, f"{prefix}{family}_{TYPE_LABELS[dtype]}_")
            if sizes["qk_size"] >= qk_size and sizes["v_size"] >= v_size
        }
        for name in sorted(widths):
            if widths[name] == min(widths.values()):
                tiles += launches(family, name, exports[name], device, features)
    if any(tile.family != "wgmma" for tile in tiles):
        return tiles

    # The CUDA-core kernel takes a head that is wider than its own in several passes.
    modules = named(exports, f"{features.module_prefix}simt_")
    simt = sorted((sizes["v_size"], name) for name, sizes in modules)
    for _, name in [each for each in simt if each[0] >= v_size][:1] or simt[-1:]:
        if tiles := list(launches("simt", name, exports[name], device, features)):
            return tiles
    raise UnsupportedError(
        f"No module of this target fits {dtype} heads of {qk_size}/{v_size} into the "
        f"{device.shared_per_block:,} bytes of shared memory of {device.name}. "
        f"Build the wheel with target {device.arch}."
    )


@functools.lru_cache(256)
def at_best_depth(*tiles: Tile) -> tuple[Tile, ...]:
    """Of the launches that differ only in depth, keep the deepest that costs no resident block."""
    shapes = itertools.groupby(tiles, lambda tile: (tile.module, tile.rows))
    return tuple(max(depths, key=lambda tile: (tile.residents, tile.slots)) for _, depths in shapes)


def smallest_tile_for(rows: int, tiles: Iterable[Tile]) -> Tile:
    """The smallest of the tiles that cover the rows in as few work items as any."""
    return min(tiles, key=lambda tile: (ceil_div(rows, tile.rows), tile.rows))


def named(exports: Exports, start: str) -> list[tuple[str, Mapping[str, int]]]:
    return [(name, exports[name]) for name in exports if name.startswith(start)]


def launches(
    family: str, name: str, sizes: Mapping[str, int], device: Device, features: Features
) -> Iterator[Tile]:
    qk_size = sizes.get("qk_size", 0)

    def tile(rows: int, threads: int, most_threads: int, shared: int, slots: int = 2) -> Iterator[Tile]:
        if shared <= device.shared_per_block:
            residents = _residents(device, shared, threads, most_threads)
            shape = rows, sizes["tile_keys"], sizes["v_size"]
            box_rows, takes_mask = sizes.get("output_box_rows", 0), bool(sizes.get("takes_mask", True))
            yield Tile(
                *(family, name, *shape, threads, shared, residents, slots, box_rows, takes_mask),
                qk_size=qk_size,
                query_box_rows=sizes.get("query_box_rows", 0),
                blocks=sizes.get("blocks", 1),
            )

    if "group_rows" not in sizes:
        yield from tile(sizes["tile_rows"], sizes["threads"], sizes["threads"], sizes["shared_bytes"])
        return
    least, most, threads = sizes["min_groups"], sizes["max_groups"], sizes["group_threads"]
    depths = range(sizes.get("min_slots", 2), sizes["max_slots"] + 1)
    if features.quantised:
        k, v = features.quantised
        slot_bytes = sizes["tile_keys"] * max(k.pitch(sizes["k_pitch_step"]), v.pitch(sizes["v_pitch_step"]))
    else:
        slot_bytes = sizes["slot_bytes"]
    for groups, slots in itertools.product(range(least, most + 1, least), depths):
        shared = sizes.get("fixed_bytes", 0) + slots * slot_bytes + groups * sizes.get("group_bytes", 0)
        shared = max(shared, sizes.get("least_shared_bytes", 0))
        yield from tile(groups * sizes["group_rows"], groups * threads, most * threads, shared, slots)


def _residents(device: Device, shared_bytes: int, threads: int, most_threads: int) -> int:
    constants = architecture_of(device.arch)
    registers = min(_MOST_REGISTERS, constants.registers // most_threads)  # as the launch bounds allow
    by_memory = device.blocks_that_fit(shared_bytes)
    return max(1, min(constants.useful_blocks, by_memory, constants.registers // (registers * threads)))
