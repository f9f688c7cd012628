"""Plans a checked call for a device: its module, splits, schedule and workspace. It touches no GPU."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.devices import Device
from ptxwheel.fattn.call import Call
from ptxwheel.fattn.layout import MAX_COUNT, Layout, require_at_most
from ptxwheel.fattn.options import UNLIMITED
from ptxwheel.fattn.parameters import Divisor, Problem, ceil_div
from ptxwheel.fattn.splits import choose_splits
from ptxwheel.fattn.tiles import Tile, available_tiles, smallest_tile_for

_WARPGROUP_ROWS = 64
_TMA_COLUMNS = 64  # one swizzled panel
_TMA_ROW_STEP = 16  # pieces of a paged tile must keep the swizzle's alignment, and not be too many
_TMA_STRIDE_LIMIT = 2**40
_CLASSIFY_FROM_QUERIES, _CLASSIFY_FROM_KEYS = 64, 512


class TensorMapLayout(NamedTuple):
    """From the innermost dimension out: column, row, head, batch."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]


class Plan(NamedTuple):
    tile: Tile
    grid: tuple[int, int, int]
    problem: Problem
    partial_floats: int  # 0 where the attention kernel writes the output itself, with no merge
    merge_grid: tuple[int, int, int]
    classifies_mask: bool
    counts_works: bool
    tensor_maps: tuple[TensorMapLayout, ...]  # of q, k, v and, if TMA stores it, the output


def plan_call(call: Call, exports: Mapping[str, Mapping[str, int]], device: Device) -> Plan:
    p = Problem.from_buffer_copy(call.problem)
    tile = choose_tile(call, available_tiles(exports, device, call.q.dtype, p.qk_size, p.v_size))
    is_hopper = tile.family == "wgmma"
    packed_heads = 1 if is_hopper else p.group
    p.packed_heads = Divisor.of(packed_heads)
    head_tiles, passes = p.heads // packed_heads, ceil_div(p.v_size, tile.v_size)

    mean_queries = ceil_div(p.q_rows, call.batch) if call.packed_q else p.q_rows
    busy_row_tiles = call.batch * ceil_div(mean_queries * packed_heads, tile.rows)
    splits = _split_count(call, tile, busy_row_tiles * head_tiles * passes, device)
    if call.packed_q:
        row_tiles, streams = p.q_rows * packed_heads // tile.rows + call.batch, splits * head_tiles
    else:
        row_tiles, streams = ceil_div(p.q_rows * packed_heads, tile.rows), call.batch * splits * head_tiles
    require_at_most(streams * row_tiles, MAX_COUNT // 2, "The number of tiles times splits")
    require_at_most(row_tiles * tile.rows, MAX_COUNT, "The number of rows in all tiles")
    p.splits, p.row_tiles, p.streams, p.works = splits, row_tiles, streams, streams * row_tiles

    # Half of the L2, since on large GPUs each half keeps its own copy of what its multiprocessors read.
    stream_bytes = ceil_div(max(call.usual_keys, 1), splits) * (p.qk_size + p.v_size) * 2
    p.section_streams = min(streams, max(device.l2_bytes // 2 // stream_bytes, 1) * p.group // packed_heads)

    merges = splits > 1 or not call.out.has_vector_rows
    blocks = min(p.works, device.multiprocessors) if is_hopper else p.works
    tensor_maps: tuple[TensorMapLayout, ...] = ()
    if is_hopper:
        p.ragged_keys, p.tma_key_rows = call.ragged_keys, _tma_key_rows(call, tile)
        p.tma_output = bool(tile.output_box_rows) and not merges and _suits_tma(call.out)
        boxes = [(call.q, tile.rows), (call.k, p.tma_key_rows), (call.v, p.tma_key_rows)]
        boxes += [(call.out, tile.output_box_rows)] * p.tma_output
        tensor_maps = tuple(_tensor_map(tensor, rows) for tensor, rows in boxes)
    return Plan(
        tile=tile,
        grid=(blocks, passes, 1),
        problem=p,
        partial_floats=splits * p.output_rows * (p.v_size + 1) if merges else 0,
        merge_grid=_plan_merge(p, exports["merge"]),
        classifies_mask=_classifying_pays(call),
        counts_works=blocks < p.works and _works_are_uneven(call),
        tensor_maps=tensor_maps,
    )


def choose_tile(call: Call, families: Mapping[str, list[Tile]]) -> Tile:
    if "simt" in families:
        return families["simt"][0]
    if "wgmma" in families and call.usual_queries >= _WARPGROUP_ROWS:
        tile = families["wgmma"][0]
        if all(map(_suits_tma, (call.q, call.k, call.v))) and _tma_key_rows(call, tile) % _TMA_ROW_STEP == 0:
            return tile
    rows = call.usual_queries * call.problem.group
    if "prefill" in families and rows > families["decode"][-1].rows:
        return families["prefill"][0]
    return smallest_tile_for(rows, families["decode"])


def _split_count(call: Call, tile: Tile, works: int, device: Device) -> int:
    p = call.problem
    if call.forced_splits:
        return max(1, min(call.forced_splits, ceil_div(p.max_keys, tile.keys)))
    queries = min(call.usual_queries, tile.rows)
    keys = max(1, min(call.usual_keys, p.window_left + queries + p.window_right))
    fill = 1.0
    if p.window_right < UNLIMITED and keys == call.usual_keys:
        fill -= min(call.usual_queries - queries, keys) / keys / 2
    if call.ragged_keys and call.batch > 1:
        fill /= 2  # the lengths are on the device, and a batch is seldom full
    tile_bytes = tile.keys * 2 * (p.qk_size + (0 if call.features.v_in_k else p.v_size))
    return choose_splits(
        works=works,
        key_tiles=ceil_div(keys, tile.keys),
        fill=fill,
        partial_tiles=p.output_rows * p.v_size * 4 / tile_bytes,
        multiprocessors=device.multiprocessors,
        residents=tile.residents,
    )


def _plan_merge(p: Problem, sizes: Mapping[str, int]) -> tuple[int, int, int]:
    """Give each row enough teams, a power of two, to have all its splits in flight at once."""
    p.merge_teams = min(1 << (ceil_div(p.splits, sizes["splits_in_flight"]) - 1).bit_length(), sizes["teams"])
    return ceil_div(p.output_rows, sizes["teams"] // p.merge_teams), ceil_div(p.v_size, sizes["columns"]), 1


def _classifying_pays(call: Call) -> bool:
    """The pass reads the whole mask once more, so it needs a long call that would read it several times."""
    if call.mask is None or call.prepared:
        return False
    shared = math.prod(call.mask.shape[:2]) < call.batch * call.problem.heads or call.mask.shape[2] == 1
    long = call.usual_queries >= _CLASSIFY_FROM_QUERIES and call.usual_keys >= _CLASSIFY_FROM_KEYS
    return long and (shared or call.mask.dtype == "bool")


def _works_are_uneven(call: Call) -> bool:
    bounded = call.features.lower_bound or call.problem.window_right < UNLIMITED
    return bounded or call.mask is not None or call.ragged_keys or call.packed_q


def _suits_tma(tensor: Layout) -> bool:
    in_range = all(0 <= stride < _TMA_STRIDE_LIMIT for stride in tensor.strides)
    return tensor.has_vector_rows and in_range and not tensor.repeats and 0 not in tensor.shape


def _tma_key_rows(call: Call, tile: Tile) -> int:
    """The most keys that one copy can take without leaving a page."""
    return math.gcd(call.k.shape[1], tile.keys) if call.paged else tile.keys


def _tensor_map(tensor: Layout, box_rows: int) -> TensorMapLayout:
    batch, rows, heads, columns = tensor.shape
    # A dimension of one element has stride 0 here, which the driver might refuse; any other will do.
    batch_stride, row_stride, head_stride = (stride or 2 * columns for stride in tensor.strides[:3])
    return TensorMapLayout(
        (columns, rows, heads, batch), (row_stride, head_stride, batch_stride), (_TMA_COLUMNS, box_rows, 1, 1)
    )
