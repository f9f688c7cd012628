"""Runs attention calls. `Runner.run` is on the path of every call, so it does as little as it can.

Work is kept at three levels. A `Runner` holds what follows from types, head sizes and options. A `_Launch`
holds what follows from a plan, which lasts for a range of lengths. A `_Sized` holds the few fields that
follow from the exact lengths and strides of k, v and the mask.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ptxwheel import arrays
from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check import overlap
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.keys import check_keys
from ptxwheel.fattn.check.mask_layout import check_prepared_mask, check_raw_mask, fit_mask
from ptxwheel.fattn.check.scalars import Scalars
from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.modules import Functions, Launchers, attention_request, merge_request
from ptxwheel.fattn.launch.packing import call_fields, variant_block
from ptxwheel.fattn.launch.prepare_mask import Classifier
from ptxwheel.fattn.launch.tensor_maps import TensorMaps
from ptxwheel.fattn.planning import tma
from ptxwheel.fattn.planning.overrides import Choice
from ptxwheel.fattn.planning.plan import Plan
from ptxwheel.fattn.planning.planner import Planner
from ptxwheel.fattn.planning.summary import KeySummary, planned_length
from ptxwheel.fattn.planning.tiles import smallest_tile_for
from ptxwheel.loader.kernel import Request

_pack_tensors = parameters.TENSORS.pack_in_order
_pack_optional = parameters.OPTIONAL_ARRAYS.pack_in_order
_pack_keys = parameters.KEYS.pack_in_order
_pack_mask = parameters.MASK.pack_in_order
_OPTIONAL_PLACES = parameters.OPTIONAL_ARRAYS.places
_NO_OPTIONAL_ARRAYS = bytes(parameters.OPTIONAL_ARRAYS.size)
_NO_MASK = bytes(parameters.MASK.size)
_FLOAT_BYTES = _COUNTER_BYTES = 4


class _Launch:
    """A plan with its modules loaded. The workspace holds partial results, the counter, then mask classes."""

    def __init__(self, plan: Plan, launchers: Launchers, sizes: Mapping[str, int], fields: bytes) -> None:
        """`sizes` holds the merge module's exports."""
        self.plan, tile = plan, plan.tile
        self.attend, self.merge = launchers
        self.grid, self.block, self.shared_bytes = plan.grid, (tile.threads, 1, 1), tile.shared_bytes
        self.merge_grid, self.merge_block = plan.merge_grid, (sizes["threads"], 1, 1)
        self.merge_shared_bytes = sizes["shared_bytes"]
        schedule = plan.schedule._asdict() | {"packed_heads": parameters.divisor(plan.schedule.packed_heads)}
        self.fields = fields + parameters.SCHEDULE.pack(**schedule) + parameters.PROBLEM.padding
        self.uses_tma, self.counts_items = tile.family == "wgmma", plan.counts_items
        self.counter_offset = plan.partial_floats * _FLOAT_BYTES
        self.classes_offset = self.counter_offset + plan.counts_items * _COUNTER_BYTES


@dataclass(slots=True)
class _Sized:
    """One is made for every new length, so only the fields that all calls have are passed to it."""

    sizes: object  # that it was made for
    launch: _Launch | None = None  # None if the output is empty
    fields: bytes = b""  # the parameter block after the addresses that the call gives
    workspace_bytes: int = 0
    tensor_maps: TensorMaps | None = None
    classifier: Classifier | None = None
    near_out: Sequence[tuple[int, int]] = ()  # for each input, the distances from `out` that may overlap


class Runner:
    """Runs one checked call, for arrays at any addresses and for keys of any length."""

    def __init__(self, functions: Functions, planner: Planner, call: Call, choice: Choice | None) -> None:
        self._functions, self._kernel = functions, functions.kernel
        self._planner, self._call, self._choice = planner, call, choice
        self._call_fields = call_fields(call)
        self._out_shape, self._dtype, self._lse_shape = call.out_shape, call.dtype, call.lse_shape
        self._is_variant = bool(call.dropout or call.quantised)
        self._by_summary: dict[tuple[object, ...], _Launch] = {}
        self._by_plan: dict[Plan, _Launch] = {}
        self._latest = _Sized(sizes=None)

    @property
    def plans(self) -> list[Plan]:
        return list(self._by_plan)

    def run(
        self,
        scope: arrays.Scope,
        q: ArrayView,
        k: ArrayView,
        v: ArrayView,
        optional: Mapping[str, ArrayView] | None = None,
        out: ArrayView | None = None,
        max_seqlen_k: int | None = None,
        prepared_shape: tuple[int, ...] | None = None,
        scalars: Scalars | None = None,
    ) -> tuple[ArrayView, ArrayView | None]:
        """Returns the output and the log-sum-exp. `optional` holds the other inputs by name."""
        sizes: object = k.shape, k.strides, v.shape, v.strides, max_seqlen_k
        if optional and "mask" in optional:
            mask, classes = optional["mask"], optional.get("mask_classes")
            sizes = (
                sizes,
                mask.shape,
                mask.strides,
                classes and (classes.shape, classes.strides),
                prepared_shape,
            )
        sized = self._latest
        if sizes != sized.sizes:
            sized = self._latest = self._size(sizes, q, k, v, optional, out, max_seqlen_k, prepared_shape)

        variant = b""
        if scalars or self._is_variant:
            variant = variant_block(self._call, optional or {}, scalars or Scalars())
        if out is None:
            out = scope.empty(self._out_shape, self._dtype)
        else:
            _refuse_overlap(out, {"q": q, "k": k, "v": v, **(optional or {})}, sized.near_out)
        lse = None if self._lse_shape is None else scope.empty(self._lse_shape, "float32")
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
            if sized.classifier:
                addresses[_OPTIONAL_PLACES["mask_classes"]] = place = workspace + launch.classes_offset
                sized.classifier.run(stream, mask=optional["mask"].pointer, classes=place)
            fields = _pack_optional(*addresses) + fields
        lse_address, partials = lse.pointer if lse else 0, workspace if merge else 0
        problem = _pack_tensors(q.pointer, k.pointer, v.pointer, out.pointer, lse_address, partials, counter)
        problem += fields
        if sized.tensor_maps is None:
            arguments = problem + variant
        else:
            arguments = sized.tensor_maps.at(q.pointer, k.pointer, v.pointer, out.pointer) + problem
        launch.attend(arguments, launch.grid, launch.block, launch.shared_bytes, stream)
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

    def _size(
        self,
        sizes: object,
        q: ArrayView,
        k: ArrayView,
        v: ArrayView,
        optional: Mapping[str, ArrayView] | None,
        out: ArrayView | None,
        max_seqlen_k: int | None,
        prepared_shape: tuple[int, ...] | None,
    ) -> _Sized:
        call = self._call
        keys = check_keys(call, k, v)
        max_queries, max_keys = call.q_rows, keys.capacity
        mask_fields, shared_mask = _NO_MASK, False
        if optional and "mask" in optional:
            if prepared_shape is None:
                mask = check_raw_mask(optional["mask"])
                batch, heads, mask_rows, _ = mask.stored_shape
                shared_mask = mask_rows == 1 or batch * heads < call.batch * call.heads
            else:
                mask = check_prepared_mask(prepared_shape, optional["mask"], optional["mask_classes"], "mask")
            max_queries, max_keys = fit_mask(call, mask, max_keys, max_seqlen_k)
            mask_fields = _pack_mask(*mask.strides, *mask.class_strides)
        if not call.output_rows:
            return _Sized(sizes)

        usual = most = planned_length(max_keys)
        if max_seqlen_k or call.keys_have_no_batch:
            usual = min(planned_length(max_seqlen_k or -(-keys.rows // (call.batch or 1))), most)
        summary = usual, most, keys.strided, keys.v_in_k, tma.suits_keys(call, keys), shared_mask
        launch = self._by_summary.get(summary) or self._plan(KeySummary(*summary))

        key_fields = _pack_keys(*keys.strides, keys.rows, keys.sequences, max_queries, max_keys)
        fields = key_fields + mask_fields + launch.fields
        if not optional:
            fields = _NO_OPTIONAL_ARRAYS + fields
        workspace_bytes = launch.classes_offset
        sized = _Sized(sizes, launch, fields, workspace_bytes)
        if launch.uses_tma:
            sized.tensor_maps = TensorMaps(self._kernel.compute_device, call, launch.plan, keys)
        if optional and launch.plan.classifies_mask:
            sized.classifier = Classifier(self._kernel, call.features.mask, mask)
            sized.workspace_bytes += mask.cells
        if out is not None:
            sized.near_out = overlap.danger_zones(out, (q, k, v, *(optional or {}).values()))
        return sized

    def _plan(self, summary: KeySummary) -> _Launch:
        plan = self._planner.plan(self._call, summary, self._choice)
        launch = self._by_plan.get(plan)
        if launch is None:
            launchers = self._functions.load(plan, self._decode_requests(plan))
            launch = _Launch(plan, launchers, self._planner.exports["merge"], self._call_fields)
        self._by_summary[summary] = self._by_plan[plan] = launch
        return launch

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
