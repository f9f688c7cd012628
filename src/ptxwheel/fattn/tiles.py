"""The attention modules that a device can run. Every size comes from a module's own exports."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.errors import UnsupportedError
from ptxwheel.fattn.options import Features
from ptxwheel.fattn.parameters import ceil_div
from ptxwheel.loader.kernel import Request

_TYPE_LABELS = {"float16": "f16", "bfloat16": "bf16"}
_REGISTERS_PER_MULTIPROCESSOR = 65536
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block

# A second block on a multiprocessor hides the first one's waits. A third adds little.
USEFUL_RESIDENTS = 2


class Tile(NamedTuple):
    """One way to launch one module."""

    family: str  # "simt", "decode", "prefill" or "wgmma"
    module: str
    rows: int
    keys: int
    v_size: int
    threads: int
    shared_bytes: int
    residents: int  # blocks that run at once on a multiprocessor, up to USEFUL_RESIDENTS
    slots: int = 2
    output_box_rows: int = 0

    def request(self, features: Features) -> Request:
        return self.module, {**features.constants(), "SLOTS": self.slots}


def available_tiles(
    exports: Mapping[str, Mapping[str, int]], device: Device, dtype: str, qk_size: int, v_size: int
) -> dict[str, list[Tile]]:
    """For each family, the launches of its smallest module that takes these heads, fewest rows first."""
    families = {}
    for family in ("decode", "prefill", "wgmma"):
        wide_enough = [
            (sizes["qk_size"] + sizes["v_size"], name)
            for name, sizes in exports.items()
            if name.startswith(f"{family}_{_TYPE_LABELS[dtype]}_")
            and sizes["qk_size"] >= qk_size
            and sizes["v_size"] >= v_size
        ]
        if wide_enough:
            name = min(wide_enough)[1]
            launches = _fixed_launch if family == "wgmma" else _grouped_launches
            families[family] = _fitting(launches(family, name, exports[name], device), device)
    if not families.get("decode"):
        # The CUDA-core kernel takes a head that is wider than its own in several passes.
        widths = sorted(
            (sizes["v_size"], name) for name, sizes in exports.items() if name.startswith("simt_")
        )
        chosen = [name for width, name in widths if width >= v_size] or [name for _, name in widths[-1:]]
        launches_of_chosen = _fixed_launch("simt", chosen[0], exports[chosen[0]], device) if chosen else []
        families = {"simt": _fitting(launches_of_chosen, device)}
        if not families["simt"]:
            raise UnsupportedError(
                f"No module of this target fits {dtype} heads of {qk_size}/{v_size} into the "
                f"{device.shared_per_block:,} bytes of shared memory of {device.name}. "
                f"Build the wheel with target {device.arch}."
            )
    return {family: tiles for family, tiles in families.items() if tiles}


def _fitting(tiles: Iterable[Tile], device: Device) -> list[Tile]:
    return [tile for tile in tiles if tile.shared_bytes <= device.shared_per_block]


def _residents(device: Device, shared_bytes: int, threads: int, most_threads: int) -> int:
    registers = min(256, _REGISTERS_PER_MULTIPROCESSOR // most_threads)  # the most that launch bounds allow
    by_memory = device.shared_per_multiprocessor // (shared_bytes + _RESERVED_SHARED_BYTES)
    return max(1, min(USEFUL_RESIDENTS, by_memory, _REGISTERS_PER_MULTIPROCESSOR // (registers * threads)))


def _fixed_launch(family: str, name: str, sizes: Mapping[str, int], device: Device) -> list[Tile]:
    threads, shared = sizes["threads"], sizes["shared_bytes"]
    residents = _residents(device, shared, threads, threads)
    shape = sizes["tile_rows"], sizes["tile_keys"], sizes["v_size"]
    box_rows = sizes.get("output_box_rows", 0)
    return [Tile(family, name, *shape, threads, shared, residents, output_box_rows=box_rows)]


def _grouped_launches(family: str, name: str, sizes: Mapping[str, int], device: Device) -> list[Tile]:
    def launch(groups: int, slots: int) -> Tile:
        threads = groups * sizes["group_threads"]
        shared = sizes["stash_bytes"] + slots * sizes["slot_bytes"] + groups * sizes["group_bytes"]
        residents = _residents(device, shared, threads, sizes["max_groups"] * sizes["group_threads"])
        shape = groups * sizes["group_rows"], sizes["tile_keys"], sizes["v_size"]
        return Tile(family, name, *shape, threads, shared, residents, slots)

    def deepest(groups: int) -> Tile:
        """The deepest pipeline that costs no resident block."""
        depths = _fitting((launch(groups, slots) for slots in range(2, sizes["max_slots"] + 1)), device)
        return [launch(groups, 2), *(tile for tile in depths if tile.residents == depths[0].residents)][-1]

    return [deepest(groups) for groups in range(sizes["min_groups"], sizes["max_groups"] + 1)]


def smallest_tile_for(rows: int, tiles: list[Tile]) -> Tile:
    """The smallest of the tiles that cover the rows in as few works as any."""
    return min(tiles, key=lambda tile: (ceil_div(rows, tile.rows), tile.rows))
