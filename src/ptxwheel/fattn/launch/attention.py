"""Runs attention calls. `Runner.run` is on the path of every call, so it does as little as it can.

Work is kept at three levels. A `Runner` holds what follows from types, head sizes and options. A `_Launch`
holds what follows from a plan, which lasts for a range of lengths. A `_Sized` holds the few fields that
follow from the exact lengths and strides of the arrays.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptxwheel import arrays
from ptxwheel.arrays import ArrayView
from ptxwheel.devices import Dimensions
from ptxwheel.errors import ArgumentError
from ptxwheel.fattn.check import overlap
from ptxwheel.fattn.check.arguments import remember
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import Keys, check_keys
from ptxwheel.fattn.check.mask_layout import Mask, check_prepared_mask, check_raw_mask, fit_mask
from ptxwheel.fattn.check.queries import Queries, check_queries
from ptxwheel.fattn.check.scalars import Scalars
from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.modules import Functions, Launchers, attention_request, merge_request
from ptxwheel.fattn.launch.packing import CallFields, variant_block
from ptxwheel.fattn.launch.parameters import NO_STRIDES
from ptxwheel.fattn.launch.prepare_mask import Classifier, require_launchable
from ptxwheel.fattn.launch.tensor_maps import TensorMaps, TensorSizes, tensor_sizes
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.plan import Plan, count_row_tiles
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.fattn.planning.summary import KeySummary, QuerySummary, planned_length, planned_queries
from ptxwheel.fattn.planning.tiles import smallest_tile_for
from ptxwheel.loader.kernel import Request

_pack_tensors = parameters.TENSORS.pack_in_order
_pack_optional = parameters.OPTIONAL_ARRAYS.pack_in_order
_pack_keys = parameters.KEYS.pack_in_order
_pack_mask = parameters.MASK.pack_in_order
_OPTIONAL_PLACES = parameters.OPTIONAL_ARRAYS.places
_NO_OPTIONAL_ARRAYS = bytes(parameters.OPTIONAL_ARRAYS.size)
_NO_MASK = bytes(parameters.MASK.size)
_FLOAT_BYTES = _COUNTER_BYTES = _FLAG_BYTES = 4


class _Grid(NamedTuple):
    """The part of a launch that follows from the exact number of tiles."""

    blocks: Dimensions
    schedule: bytes


class _Launch:
    """A plan with its modules loaded. The workspace holds partial results, two words, then mask classes."""

    def __init__(self, functions: Functions, plan: Plan, launchers: Launchers) -> None:
        sizes = functions.exports("merge")
        self.plan, tile = plan, plan.tile
        self.attend, self.merge, self.check_order = launchers
        if (cluster := plan.splits.cluster) > 1:
            self.attend = functools.partial(self.attend, cluster=(1, 1, cluster))
        self.block, self.shared_bytes = (tile.threads, 1, 1), tile.shared_bytes
        self.merge_grid, self.merge_block = plan.merge_grid, (sizes["threads"], 1, 1)
        self.merge_shared_bytes = sizes["shared_bytes"]
        self.packed_heads, self.tile_rows = plan.schedule.packed_heads, plan.schedule.tile_rows
        self.grids: dict[int, _Grid] = {}  # by the number of row tiles
        self.tensor_maps = TensorMaps(functions.kernel.compute_device, plan) if tile.uses_tma else None
        self.no_dropout = bytes(parameters.DROPOUT.size) if tile.family == "wgmma" else b""
        self.classifier = Classifier(functions, plan.features.mask) if plan.classifies_mask else None
        self.counts_items = plan.counts_items
        self.counter_offset = plan.partial_floats * _FLOAT_BYTES
        self.order_offset = self.counter_offset + plan.counts_items * _COUNTER_BYTES
        self.classes_offset = self.order_offset + plan.checks_order * _FLAG_BYTES
        self.order_block = sizes.get("order_threads", 0), 1, 1

    def add_grid(self, row_tiles: int) -> _Grid:
        plan = self.plan.with_row_tiles(row_tiles)
        schedule = plan.schedule._asdict() | {"packed_heads": parameters.divisor(self.packed_heads)}
        grid = _Grid(plan.grid, parameters.SCHEDULE.pack(**schedule) + parameters.PROBLEM.padding)
        return self.grids.setdefault(row_tiles, grid)


class _Sized:
    """One is made for every new length. It takes from the one before whatever has not changed."""

    # What it was made for.
    query_sizes: object
    key_sizes: object
    mask_sizes: object

    queries: Queries
    query_summary: tuple[int, int, int, bool, bool, bool, bool]  # a QuerySummary, which is slower to make
    call_fields: bytes
    keys: Keys
    keys_suit_tma: bool
    mask: Mask

    launch: _Launch | None  # None if the output is empty
    grid: _Grid
    fields: bytes  # the parameter block after the addresses that the call gives
    workspace_bytes: int
    tensor_sizes: TensorSizes
    near_out: Sequence[tuple[int, int]]  # for each input, the distances from `out` that may overlap


class Runner:
    """Runs one checked call, for arrays at any addresses and for queries and keys of any length."""

    def __init__(self, functions: Functions, planner: Planner, call: Call, choice: Choice | None) -> None:
        self._functions, self._kernel = functions, functions.kernel
        self._planner, self._call, self._choice = planner, call, choice
        self._call_fields, self._dtype = CallFields(call), call.dtype
        self._is_variant = bool(call.dropout or call.quantised)
        self._start_anew()

    def _start_anew(self) -> None:
        self._launches: dict[object, _Launch] = {}  # by the summaries of the queries and the keys
        self._latest = nothing = _Sized()
        nothing.query_sizes = nothing.key_sizes = nothing.mask_sizes = None

    @property
    def plans(self) -> list[Plan]:
        return list(dict.fromkeys(launch.plan for launch in list(self._launches.values())))

    def run(
        self,
        scope: arrays.Scope,
        q: ArrayView,
        k: ArrayView,
        v: ArrayView,
        optional: Mapping[str, ArrayView] | None = None,
        out: ArrayView | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
        prepared_shape: tuple[int, ...] | None = None,
        scalars: Scalars | None = None,
    ) -> tuple[ArrayView, ArrayView | None]:
        """Returns the output and the log-sum-exp. `optional` holds the other inputs by name."""
        query_sizes = q.shape, q.strides, max_seqlen_q, out and (out.shape, out.strides)
        key_sizes = k.shape, k.strides, v.shape, v.strides, max_seqlen_k
        mask_sizes = None
        if optional and "mask" in optional:
            mask, classes = optional["mask"], optional.get("mask_classes")
            mask_sizes = (
                mask.shape,
                mask.strides,
                classes and (classes.shape, classes.strides),
                prepared_shape,
            )
        sized = before = self._latest
        same_queries, same_keys = query_sizes == before.query_sizes, key_sizes == before.key_sizes
        if not (same_queries and same_keys and mask_sizes == before.mask_sizes):
            sized = _Sized()
            sized.query_sizes, sized.key_sizes, sized.mask_sizes = query_sizes, key_sizes, mask_sizes
            if same_queries:
                sized.queries, sized.query_summary = before.queries, before.query_summary
                sized.call_fields = before.call_fields
            else:
                self._size_queries(sized, check_queries(self._call, q, out, max_seqlen_q))
            if same_keys:
                sized.keys, sized.keys_suit_tma = before.keys, before.keys_suit_tma
            else:
                sized.keys = check_keys(self._call, k, v)
                sized.keys_suit_tma = tma.suits_keys(self._call, sized.keys)
            self._size_launch(sized, optional, max_seqlen_k, prepared_shape)
            if out is not None:
                inputs = (q, k, v, *(optional or {}).values()) if sized.launch else ()
                sized.near_out = overlap.danger_zones(out, inputs)
            self._latest = sized

        variant, queries, given_out = b"", sized.queries, out
        if scalars or self._is_variant:
            variant = variant_block(self._call, optional or {}, scalars or Scalars())
        if out is None:
            out = scope.empty(queries.out_shape, self._dtype)
        else:
            _refuse_overlap(out, {"q": q, "k": k, "v": v, **(optional or {})}, sized.near_out)
        lse = None if queries.lse_shape is None else scope.empty(queries.lse_shape, "float32")
        launch = sized.launch
        if launch is None:
            return out, lse

        stream, merge, fields = scope.stream, launch.merge, sized.fields
        workspace = counter = 0
        if sized.workspace_bytes:
            workspace = scope.workspace(sized.workspace_bytes)
            if launch.counts_items:
                counter = workspace + launch.counter_offset
                self._kernel.compute_device.zero(counter, _COUNTER_BYTES, stream)
        if optional:
            addresses = [0] * len(_OPTIONAL_PLACES)
            for name, view in optional.items():
                if name in _OPTIONAL_PLACES:  # the others are in the variant's block
                    addresses[_OPTIONAL_PLACES[name]] = view.pointer
            if launch.classifier:
                addresses[_OPTIONAL_PLACES["mask_classes"]] = place = workspace + launch.classes_offset
                launch.classifier.run(sized.mask, stream, source=optional["mask"].pointer, classes=place)
            if launch.check_order:
                addresses[_OPTIONAL_PLACES["descends"]] = workspace + launch.order_offset
            fields = _pack_optional(*addresses) + fields
        lse_address, partials = lse.pointer if lse else 0, workspace if merge else 0
        problem = _pack_tensors(q.pointer, k.pointer, v.pointer, out.pointer, lse_address, partials, counter)
        problem += fields
        if launch.tensor_maps is None:
            arguments = problem + variant
        else:
            maps = launch.tensor_maps.at(sized.tensor_sizes, q.pointer, k.pointer, v.pointer, out.pointer)
            arguments = maps + problem + (variant or launch.no_dropout)
        if launch.check_order:
            launch.check_order(problem, (1, 1, 1), launch.order_block, 0, stream)
        try:
            launch.attend(arguments, sized.grid.blocks, launch.block, launch.shared_bytes, stream)
        except ArgumentError:
            if launch.plan.splits.cluster == 1:
                raise
            # A part of a GPU, such as a green context, may have no room for a cluster.
            self._planner = self._planner.without_clusters()
            self._start_anew()
            return self.run(
                scope, q, k, v, optional, given_out, max_seqlen_q, max_seqlen_k, prepared_shape, scalars
            )
        if merge:
            # As a dependent launch, the merge starts up while attention runs.
            merge(
                problem,
                launch.merge_grid,
                launch.merge_block,
                launch.merge_shared_bytes,
                stream,
                dependent=True,
            )
        return out, lse

    def _size_queries(self, sized: _Sized, queries: Queries) -> None:
        call, rows = self._call, queries.rows
        mean = usual = planned = planned_queries(rows)
        if call.packed_q:
            mean, usual = planned_queries(queries.mean), planned_queries(queries.usual)
        suits_tma = not queries.strided and tma.suits_queries(call, rows, queries.strides)
        out_suits_tma = "out" not in call.arrays or tma.suits_queries(call, rows, queries.out_strides)
        sized.queries = queries
        sized.query_summary = (
            planned, mean, usual, queries.strided, suits_tma, queries.out_strided, out_suits_tma,
        )  # fmt: skip
        sized.call_fields = self._call_fields.pack(queries, queries.out_strides, queries.lse_strides)

    def _size_launch(
        self,
        sized: _Sized,
        optional: Mapping[str, ArrayView] | None,
        max_seqlen_k: int | None,
        prepared_shape: tuple[int, ...] | None,
    ) -> None:
        """Check the mask, find the plan, and pack the fields."""
        call, queries, keys = self._call, sized.queries, sized.keys
        max_queries, max_keys = queries.rows, keys.capacity
        mask, shared_mask = None, False
        if optional and "mask" in optional:
            if prepared_shape is None:
                mask = check_raw_mask(optional["mask"])
                by_batch, by_row, by_head, _ = mask.strides
                shared_mask = not (by_row and (by_head or call.heads == 1) and (by_batch or call.batch == 1))
            else:
                mask = check_prepared_mask(prepared_shape, optional["mask"], optional["mask_classes"], "mask")
            max_queries, max_keys = fit_mask(call, mask, queries, max_keys, max_seqlen_k)
        if not queries.output_rows:
            sized.launch = None
            return

        usual = most = planned_length(max_keys)
        if max_seqlen_k or call.keys_have_no_batch:
            usual = min(planned_length(max_seqlen_k or -(-keys.rows // (call.batch or 1))), most)
        summaries = (
            sized.query_summary,
            usual,
            most,
            keys.strided,
            keys.v_in_k,
            sized.keys_suit_tma,
            shared_mask,
            not max_seqlen_k,
        )
        sized.launch = launch = self._launches.get(summaries) or self._plan(summaries)
        row_tiles = count_row_tiles(call, queries.rows * launch.packed_heads, launch.tile_rows)
        sized.grid = grid = launch.grids.get(row_tiles) or launch.add_grid(row_tiles)
        sized.workspace_bytes = launch.classes_offset
        if launch.tensor_maps:
            sized.tensor_sizes = tensor_sizes(call, queries, keys)

        mask_fields = _NO_MASK
        if mask:
            if launch.classifier:
                sized.mask = mask.classify()
                require_launchable(mask)
                sized.workspace_bytes += mask.cells
            has_classes = launch.classifier or prepared_shape is not None
            mask_fields = _pack_mask(*mask.strides + (mask.class_strides if has_classes else NO_STRIDES))
        key_fields = _pack_keys(*keys.strides, keys.rows, keys.sequences, max_queries, max_keys)
        no_addresses = b"" if optional else _NO_OPTIONAL_ARRAYS
        sized.fields = b"".join((no_addresses, key_fields, mask_fields, sized.call_fields, grid.schedule))

    def _plan(self, summaries: tuple[Any, ...]) -> _Launch:
        queries, *keys = summaries
        plan = self._planner.plan(self._call, QuerySummary(*queries), KeySummary(*keys), self._choice)
        launchers = self._functions.load(plan, self._decode_requests(plan))
        launch = _Launch(self._functions, plan, launchers)
        return remember(self._launches, summaries, launch)

    def _decode_requests(self, plan: Plan) -> Iterator[Request]:
        """A model's first call is its prefill. These are the modules that the tokens after it will need."""
        call = self._call
        tiles = self._planner.reachable_tiles(plan.features, call.qk_size, call.v_size)
        if decode := [tile for tile in tiles if tile.family == "decode"]:
            yield attention_request(smallest_tile_for(call.group, decode), plan.features)
        yield merge_request(call.dtype)


def _refuse_overlap(
    out: ArrayView, inputs: Mapping[str, ArrayView], zones: Sequence[tuple[int, int]]
) -> None:
    for (name, view), (low, high) in zip(inputs.items(), zones, strict=False):
        if low < view.pointer - out.pointer < high:
            overlap.require_apart(out, "out", view, "mask" if name == "mask_classes" else name)
