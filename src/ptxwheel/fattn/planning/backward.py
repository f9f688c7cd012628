"""Plans a backward call: how its keys and rows are divided among blocks, and what workspace that takes.

A sequence's key tiles are dealt in turn to `key_shares` blocks, and its row tiles to `splits` blocks. Splits
each write their own fp32 dk and dv. Normally every key tile has a block of its own, and all of them add to
one fp32 dq in any order. A deterministic call has few shares, and each has its own copy of dq.
On wgmma each of those blocks is a work item, and one persistent block on each multiprocessor claims them.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.devices import Device, Dimensions
from ptxwheel.fattn.check.backward import BackwardCall
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.check.layout import MAX_COUNT, require_at_most
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.integers import ceil_div
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.architectures import architecture_of
from ptxwheel.fattn.planning.backward_tile_choice import BackwardTile, choose_tile, usable_tiles
from ptxwheel.fattn.planning.overrides import Choice, Table
from ptxwheel.fattn.planning.summary import CallKind, KeySummary, QuerySummary, options_of
from ptxwheel.fattn.planning.tiles import Exports

ROWS_MODULE = "backward_rows"
SPLIT_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)

_FLOAT_BYTES = 4
_ROW_TERM_BYTES = 8
_EXTREMES_BYTES = 16
_COUNTER_BYTES = 4
_MOST_DQ_COPIES = 16

# Estimates, which nothing has measured.
_ITEM_COST = 3.0  # in row tiles: loading K and V, and writing dk and dv
_FLOPS_PER_BYTE = 100  # a GPU does about this much of the products' work while it moves a byte
_LEAST_GAIN = 1.1  # more copies and splits take more memory, so they must be clearly faster


class Workspace(NamedTuple):
    """The bytes of each part, under the name of its address in the kernels' parameter blocks."""

    row_terms: int
    row_maxima: int
    extremes: int
    dq_sums: int
    dk_partials: int
    dv_partials: int
    d_out_copy: int
    sink_terms: int
    mask_classes: int
    next_item: int = 0


class BackwardPlan(NamedTuple):
    kind: CallKind
    features: Features
    tile: BackwardTile
    work_items: int
    grid: Dimensions
    key_shares: int  # of one sequence, or of all together if `finds_sequence`
    finds_sequence: bool
    key_step: int
    splits: int
    key_ranges: int  # each is one (sequence, KV head, split)
    section_ranges: int
    dq_copies: int
    head_packs: int  # backward/gradients.cuh explains these three
    row_blocks: int
    sequence_blocks: int
    rows_grid: Dimensions
    workspace: Workspace


def tuning_options(features: Features, deterministic: bool) -> str:
    """What sets a backward call's entry in a tuning table apart from the forward call's."""
    return " ".join(filter(None, ("backward", "deterministic" * deterministic, options_of(features))))


def plan_backward(
    call: BackwardCall,
    exports: Exports,
    device: Device,
    table: Table | None = None,
    choice: Choice | None = None,
) -> BackwardPlan:
    """The call must have at least one query, head and sequence.

    `choice` takes the place of the tuning table. Its family only says whether to use wgmma, and the rest of
    either is ignored unless it names a tile that can run the call.
    """
    kind, tiles = _kind_of(call), usable_tiles(call, exports, device)
    if choice is None and table and kind in table:
        choice = table[kind].choice_for()
    if choice and choice.family:
        tiles = [tile for tile in tiles if tile.is_wgmma == (choice.family == "wgmma")] or tiles
    chosen = next((tile for tile in tiles if choice and tile.is_named_by(choice)), None)
    tile = chosen or choose_tile(call, tiles)
    shares, splits = _divide_work(call, tile, device, choice.splits if choice and chosen else None)
    dq_copies = shares if call.deterministic else 1
    finds_sequence = call.packed_k and not call.deterministic
    if finds_sequence:
        shares = call.keys.rows // tile.keys + call.batch
    elif not call.deterministic:
        shares = ceil_div(call.keys.rows, tile.keys)
    key_ranges = splits * call.kv_heads * (1 if finds_sequence else call.batch)
    work_items = key_ranges * shares
    require_at_most(work_items, MAX_COUNT // 2, "The number of key tiles times KV heads")
    blocks = min(work_items, device.multiprocessors) if tile.is_wgmma else work_items

    sizes = exports[ROWS_MODULE]
    packed_heads = tile.packed_heads(call.group)
    rows, head_packs = call.queries.rows * packed_heads, call.heads // packed_heads
    sequence_blocks = ceil_div(rows, sizes["block_rows"])
    row_blocks = rows // sizes["block_rows"] + call.batch if call.packed_q else call.batch * sequence_blocks
    padded_rows = head_packs * row_blocks * sizes["block_rows"]
    require_at_most(padded_rows, MAX_COUNT, "The number of rows in all tiles")
    workspace = _workspace(call, tile, padded_rows, dq_copies, splits, device)

    return BackwardPlan(
        kind=kind,
        features=call.features,
        tile=tile,
        work_items=work_items,
        grid=(blocks, tile.column_passes, 1),
        key_shares=shares,
        finds_sequence=finds_sequence,
        key_step=shares * tile.keys if call.deterministic else UNLIMITED,
        splits=splits,
        key_ranges=key_ranges,
        section_ranges=min(key_ranges, _section_ranges(call, tile, shares, splits, device)),
        dq_copies=dq_copies,
        head_packs=head_packs,
        row_blocks=row_blocks,
        sequence_blocks=sequence_blocks,
        rows_grid=(_blocks_for_rows(call, head_packs * row_blocks, sizes, device), 1, 1),
        workspace=workspace._replace(next_item=_COUNTER_BYTES if blocks < work_items else 0),
    )


def _usual_keys(call: BackwardCall) -> int:
    keys = call.max_keys
    return min(call.max_seqlen_k or ceil_div(keys, call.batch), keys) if call.packed_k else keys


def _kind_of(call: BackwardCall) -> CallKind:
    queries = QuerySummary(call.queries.rows, call.queries.mean, call.queries.usual)
    kind = CallKind.of(call, queries, KeySummary(_usual_keys(call), call.max_keys), call.features)
    return kind._replace(options=tuning_options(call.features, call.deterministic))


def _divide_work(
    call: BackwardCall, tile: BackwardTile, device: Device, asked_splits: int | None
) -> tuple[int, int]:
    """A usual sequence's key shares and splits: of the nearly fastest, those with the least memory."""
    sequences, keys = call.batch, _usual_keys(call)
    if call.packed_k:
        sequences = min(ceil_div(call.keys.rows, max(keys, 1)), call.batch)
    key_tiles = max(ceil_div(keys, tile.keys), 1)
    queries = min(call.queries.usual, call.window_left + tile.keys + call.window_right)
    steps, step_tiles = tile.row_tiles(max(queries, 1), call.group)
    heads = max(sequences, 1) * call.kv_heads * tile.column_passes
    triangular = _is_triangular(call) and 2 * call.queries.usual > keys
    tile_flops = 2 * tile.rows * tile.keys * (3 * call.qk_size + 2 * call.v_size)

    def extra_bytes(shares: int, splits: int) -> int:
        dq_copies = shares - 1 if call.deterministic else 0
        floats = dq_copies * call.queries.output_rows * tile.dq_columns
        return _FLOAT_BYTES * (floats + _partial_rows(call, splits) * (call.qk_size + call.v_size))

    def time(shares: int, splits: int) -> float:
        blocks, turns = heads * shares * splits, ceil_div(key_tiles, shares)
        rounds = float(ceil_div(blocks, device.multiprocessors))
        rows = float(ceil_div(steps, splits) * step_tiles)
        if triangular and turns == 1:
            rounds = max(1.0, blocks / device.multiprocessors / 2)
        elif triangular:
            rows *= (turns + 1) / (2 * turns)
        moving = 2 * extra_bytes(shares, splits) * _FLOPS_PER_BYTE / tile_flops / device.multiprocessors
        return rounds * turns * (rows + _ITEM_COST) + moving

    shares = range(1, min(key_tiles, _MOST_DQ_COPIES) + 1) if call.deterministic else [key_tiles]
    splits = [count for count in SPLIT_COUNTS if count <= steps]
    if asked_splits:
        splits = [min(asked_splits, splits[-1])]
    times = {choice: time(*choice) for choice in itertools.product(shares, splits)}
    limit = _LEAST_GAIN * min(times.values())
    return min((choice for choice in times if times[choice] <= limit), key=lambda each: extra_bytes(*each))


def _is_triangular(call: BackwardCall) -> bool:
    """Whether the first key tile may take twice as long as the mean one, as in causal attention."""
    return call.window_right < UNLIMITED <= call.window_left


def _section_ranges(call: BackwardCall, tile: BackwardTile, shares: int, splits: int, device: Device) -> int:
    """How many key ranges run together, longest tiles first: as many as have their rows in the L2 cache.

    Uneven tiles need two rounds of blocks in a section, or the last long one would end after all the others.
    """
    row_bytes = (call.qk_size + call.v_size) * call.dq.item_size + _FLOAT_BYTES * tile.dq_columns
    range_bytes = ceil_div(max(call.queries.usual, 1) * call.group, splits) * row_bytes
    least = ceil_div(2 * device.multiprocessors, max(shares, 1)) if _is_triangular(call) else 1
    return max(device.l2_bytes // architecture_of(device.arch).l2_copies // range_bytes, least)


def _partial_rows(call: BackwardCall, splits: int) -> int:
    return splits * call.keys.batch * call.keys.rows * call.kv_heads if splits > 1 else 0


def _blocks_for_rows(call: BackwardCall, row_blocks: int, sizes: Mapping[str, int], device: Device) -> int:
    """Enough for every row and, where there are many more keys than rows, to fill the device with those."""
    key_blocks = ceil_div(call.keys.batch * call.keys.rows * call.kv_heads, sizes["block_rows"])
    blocks = max(row_blocks, min(key_blocks, 4 * sizes["row_blocks"] * device.multiprocessors))
    return ceil_div(blocks, sizes["row_blocks"])


def _workspace(
    call: BackwardCall, tile: BackwardTile, padded_rows: int, dq_copies: int, splits: int, device: Device
) -> Workspace:
    d_out = call.d_out
    reads_d_out = d_out.has_vector_rows and (
        not tile.is_wgmma or tma.suits_queries(call, call.queries.rows, d_out.strides)
    )
    return Workspace(
        row_terms=padded_rows * _ROW_TERM_BYTES,
        row_maxima=padded_rows * _FLOAT_BYTES,
        extremes=(call.batch * call.kv_heads + 1) * _EXTREMES_BYTES,  # the last holds a flag
        dq_sums=dq_copies * padded_rows * tile.dq_columns * _FLOAT_BYTES,
        dk_partials=_partial_rows(call, splits) * call.qk_size * _FLOAT_BYTES,
        dv_partials=_partial_rows(call, splits) * call.v_size * _FLOAT_BYTES,
        d_out_copy=0 if reads_d_out else call.queries.output_rows * call.v_size * d_out.item_size,
        sink_terms=call.queries.output_rows * _FLOAT_BYTES if call.returns_d_sinks else 0,
        mask_classes=call.mask.cells if call.mask and _classifying_pays(call, device) else 0,
    )


def _classifying_pays(call: BackwardCall, device: Device) -> bool:
    """A tile costs more here than in the forward pass, so a long call classifies a raw mask of any kind."""
    constants = architecture_of(device.arch)
    return (
        "mask_classes" not in call.arrays
        and call.queries.usual >= constants.classify_from_queries
        and call.max_keys >= constants.classify_from_keys
    )
