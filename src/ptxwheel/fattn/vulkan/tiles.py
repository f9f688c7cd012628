"""The tiles that a Vulkan device can run. Every size is a specialization constant of the shaders."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel.fattn.integers import ceil_div, round_up
from ptxwheel.fattn.planning.tiles import Exports, Tile
from ptxwheel.vulkan.adapters import SOFTWARE, Adapter, Shape
from ptxwheel.vulkan.quirks import Quirk, quirks_of

THREADS = 128
_CHUNK_VALUES, _CHUNK_BYTES = 8, 16
_PARKED_BYTES = 224
_USEFUL_SHARED_BYTES = 32 << 10  # more would leave a multiprocessor too few workgroups

# The shapes that there are modules for, best first, with the subgroup size that each one's hardware likes.
_SUBGROUP_SIZES: dict[Shape, int] = {(16, 16, 16): 32, (8, 16, 16): 16, (8, 8, 16): 8, (8, 8, 8): 8}

# What the PTX modules export. A shader cannot, so these repeat its constants.
_BLOCK = {"threads": THREADS, "shared_bytes": 0}
EXPORTS: Exports = {
    "merge": _BLOCK | {"teams": 16, "columns": 32, "splits_in_flight": 4, "largest_cluster": 1},
    "merge_results": _BLOCK | {"block_rows": 4, "most_parts": 16},
    **dict.fromkeys(("prepare_mask", "append", "quantised_append"), _BLOCK),
}


class Vendor(NamedTuple):
    """What a maker's compiler fits into registers. The figures come from its statistics."""

    sums: int = 32  # of the output, for each thread
    scores: int = 8  # likewise, on the baseline
    lone_row_parts: int = 4  # threads that share a key when there is one row
    staged_chunks: int = 8  # of K or V, on their way to shared memory
    lacks_scalar_registers: bool = False  # see PARKED in common/work_item.slang


_VENDORS = {
    "AMD": Vendor(sums=64, scores=16),
    "NVIDIA": Vendor(sums=64, scores=16),
    "Intel": Vendor(staged_chunks=4, lacks_scalar_registers=True),
}
_ON_A_CPU = Vendor(sums=64, scores=16, lone_row_parts=2)
_FOR_CPU_NEEDS = {"shaderFloat16", "shaderInt16", "storageBuffer16BitAccess"}


class Matrices(NamedTuple):
    shape: Shape
    subgroup_size: int

    def module(self, kind: str) -> str:
        return "{}_{}x{}x{}".format(kind, *self.shape)


def matrices_of(adapter: Adapter) -> Matrices | None:
    """Only a subgroup size that the driver grants is used, since the one that it reports may be wrong."""
    sizes = [
        size for size in adapter.granted_subgroup_sizes if THREADS // adapter.most_subgroups <= size <= 64
    ]
    shapes = [shape for shape in _SUBGROUP_SIZES if shape in adapter.matrix_shapes]
    needed = {"shaderFloat16", "vulkanMemoryModel", "vulkanMemoryModelDeviceScope", "subgroupBallot"}
    if not (sizes and shapes and needed <= adapter.features) or Quirk.WRONG_MATRICES in quirks_of(adapter):
        return None
    return Matrices(shapes[0], min(sizes, key=lambda size: abs(size - _SUBGROUP_SIZES[shapes[0]])))


class _Shape(NamedTuple):
    family: str
    rows: int
    keys: int
    slab_chunks: int = 0  # none in the decode family
    parts: int = 1

    def shared_bytes(self, qk_size: int) -> int:
        queries = self.rows * (round_up(qk_size // _CHUNK_VALUES, 2) + 1) * _CHUNK_BYTES
        slab = self.keys * (self.slab_chunks + 1) * _CHUNK_BYTES if self.slab_chunks else 0
        scores = 4 * round_up(self.parts * self.keys * self.rows, _CHUNK_VALUES * THREADS)
        weights = {"decode": 4 * self.keys, "prefill": 0, "matrix": 2 * self.keys + _CHUNK_BYTES}[self.family]
        maxima_factors_and_padding = 8 * self.rows + 3 * _CHUNK_BYTES
        return queries + slab + scores + self.rows * weights + maxima_factors_and_padding + _PARKED_BYTES

    def sums(self, v_size: int) -> int:
        if self.family == "decode":
            return self.rows * _CHUNK_VALUES
        return self.rows * round_up(v_size, self.slab_chunks * _CHUNK_VALUES) // THREADS


def available_tiles(adapter: Adapter, matrices: Matrices | None, qk_size: int, v_size: int) -> list[Tile]:
    """For each family and number of rows, the best tile that fits."""
    vendor = _ON_A_CPU if adapter.kind == SOFTWARE else _VENDORS.get(adapter.vendor, Vendor())
    room = min(adapter.shared_bytes, _USEFUL_SHARED_BYTES)
    tiles: dict[tuple[str, int], Tile] = {}
    for shape in _shapes(vendor, matrices, v_size):
        if shape.shared_bytes(qk_size) > room or shape.sums(v_size) > vendor.sums:
            continue
        constants = {"ROWS": shape.rows, "KEYS": shape.keys, "K_HEAD": qk_size, "V_HEAD": v_size}
        constants |= {"SLAB_CHUNKS": shape.slab_chunks} if shape.slab_chunks else {"PARTS": shape.parts}
        module, constants["PARKED"] = shape.family, vendor.lacks_scalar_registers
        if _suits_cpu_module(adapter, shape):
            module += "_for_cpu"
        if matrices and shape.family == "matrix":
            module, constants["SUBGROUP_SIZE"] = matrices.module("matrix"), matrices.subgroup_size
        sizes = shape.rows, shape.keys, v_size, THREADS, shape.shared_bytes(qk_size)
        tile = Tile(shape.family, module, *sizes, residents=1, constants=tuple(constants.items()))
        tiles.setdefault((shape.family, shape.rows), tile)
    return list(tiles.values())


def _suits_cpu_module(adapter: Adapter, shape: _Shape) -> bool:
    if adapter.kind != SOFTWARE or not adapter.features >= _FOR_CPU_NEEDS:
        return False
    # A subgroup must lie within a team. With 16 lanes, lavapipe also crashes on making a 64-bit value of two.
    has_small_subgroups = "subgroupBallot" in adapter.features and adapter.subgroup_size <= 8
    return shape.family == "decode" or (shape.family == "prefill" and has_small_subgroups)


def _shapes(vendor: Vendor, matrices: Matrices | None, v_size: int) -> Iterator[_Shape]:
    """Among those with as many rows, the better come first."""
    for rows in (1, 2, 4, 8):
        yield _Shape(
            "decode", rows, 128 if rows <= 2 else 64, parts=vendor.lone_row_parts if rows == 1 else 4
        )
    slabs = (16, 8) if ceil_div(v_size, 64) % 2 == 0 else (8,)
    steps = [
        (keys, slab_chunks)
        for keys, slab_chunks in itertools.product((64, 32), slabs)
        if keys * slab_chunks <= vendor.staged_chunks * THREADS
    ]
    if vendor.lacks_scalar_registers:  # each further slab costs registers too
        steps.sort(key=lambda step: -step[1])
    for rows, (keys, slab_chunks) in itertools.product((16, 32, 64), steps):
        if rows * keys <= vendor.scores * THREADS:
            yield _Shape("prefill", rows, keys, slab_chunks)
        if matrices and rows * keys >= _CHUNK_VALUES * THREADS:
            m, n, _ = matrices.shape
            team = THREADS // matrices.subgroup_size * m // rows
            if 0 < team * n <= min(keys, slab_chunks * _CHUNK_VALUES):
                yield _Shape("matrix", rows, keys, slab_chunks)
