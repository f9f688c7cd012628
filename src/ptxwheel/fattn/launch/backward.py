"""Runs backward calls: a pass over the rows, the main kernel, and a pass that rounds the sums."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ptxwheel import arrays
from ptxwheel.arrays import ITEM_SIZES, ArrayView
from ptxwheel.devices import ComputeDevice, Device
from ptxwheel.errors import ArgumentTypeError
from ptxwheel.fattn.check.arguments import remember, typed
from ptxwheel.fattn.check.backward import (
    ARRAY_OPTIONS,
    PLAIN_OPTIONS,
    BackwardCall,
    check_option_names,
    require_trainable_heads,
)
from ptxwheel.fattn.check.features import Element, Features
from ptxwheel.fattn.check.scalars import split_seed
from ptxwheel.fattn.integers import VECTOR_BYTES, round_up
from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.backward_parameters import (
    GRADIENT_ADDRESSES,
    gradient_fields,
    problem_fields,
    vector_d_out_strides,
)
from ptxwheel.fattn.launch.modules import Functions, Geometry, classifier_request
from ptxwheel.fattn.launch.packing import dropout_block
from ptxwheel.fattn.launch.parameters import Section
from ptxwheel.fattn.launch.prepare_mask import Classifier, require_launchable
from ptxwheel.fattn.launch.tensor_maps import boxes_of, tensor_sizes
from ptxwheel.fattn.planning.backward import ROWS_MODULE, BackwardPlan, plan_backward, tuning_options
from ptxwheel.fattn.planning.backward_tile_choice import BackwardTile, available_tiles, usual_tiles
from ptxwheel.fattn.planning.overrides import Choice, Table
from ptxwheel.fattn.planning.tiles import Exports
from ptxwheel.fattn.prepared_mask import PreparedMask
from ptxwheel.loader.kernel import Kernel, Request

_PART_ALIGNMENT = 256
_NO_DROPOUT = bytes(parameters.DROPOUT.size)


def backward_requests(
    exports: Exports,
    device: Device,
    features: Features,
    qk_size: int,
    v_size: int,
    table: Table | None = None,
) -> Iterator[Request]:
    """Every module that such calls could load, the usual main kernel first."""
    require_trainable_heads(qk_size, v_size)
    check_option_names({"block_table": features.paged or None, "kv_format": features.quantised})
    features = features._replace(v_in_k=False)
    tiles = available_tiles(exports, device, features, qk_size, v_size)
    wanted = [(features.dtype, qk_size, v_size, tuning_options(features, each)) for each in (False, True)]
    tuned = [
        tile
        for kind, winner in (table or {}).items()
        for tile in tiles
        if (kind.dtype, kind.qk_size, kind.v_size, kind.options) in wanted
        and tile.is_named_by(winner.choice_for())
    ]
    yield from (main_request(tile, features) for tile in dict.fromkeys(usual_tiles(tiles) + tuned))
    yield ROWS_MODULE, features.constants()
    if features.mask not in (Element.none, Element.prepared, Element.sparse):
        yield classifier_request(features.mask)


def main_request(tile: BackwardTile, features: Features) -> Request:
    constants = {**features.constants(), "DROPS": features.dropout}
    return tile.module, constants if tile.is_wgmma else {**constants, "STAGES": tile.stages}


class BackwardPass:
    """One device's backward calls. `plan_backward` explains `table` and `choice`."""

    def __init__(
        self, kernel: Kernel, exports: Exports, table: Table | None = None, choice: Choice | None = None
    ) -> None:
        self._kernel, self._exports, self._table, self._choice = kernel, exports, table, choice
        self._runners: dict[object, _Runner] = {}

    @property
    def plans(self) -> list[BackwardPlan]:
        return [runner.plan for runner in list(self._runners.values()) if runner.plan]

    def run(
        self,
        scope: arrays.Scope,
        given: Mapping[str, object],
        options: Mapping[str, Any],
        deterministic: object,
        return_d_sinks: object,
    ) -> tuple[Any, ...]:
        """`given` holds d_out, q, k, v, out, lse and d_lse by name, and `options` the forward call's."""
        check_option_names(options)
        inputs = {**given, **{name: options.get(name) for name in ARRAY_OPTIONS}}
        seed, inputs["seed"] = split_seed(options.get("seed"))
        prepared_shape = None
        if type(mask := inputs["mask"]) is PreparedMask:
            inputs["mask"], inputs["mask_classes"] = mask.values, mask.classes
            prepared_shape = tuple(mask.shape)
        views = {name: scope.view(array, name) for name, array in inputs.items() if array is not None}

        try:
            key: object = (
                *[(name, a.pointer % VECTOR_BYTES, a.dtype, a.shape, a.strides) for name, a in views.items()],
                *[(name, typed(options[name])) for name in PLAIN_OPTIONS if name in options],
                prepared_shape, typed(deterministic), typed(return_d_sinks),
            )  # fmt: skip
            runner = self._runners.get(key)
        except TypeError:  # an unhashable option, which `BackwardCall` explains
            key = runner = None
        if runner is None:
            for name in given:
                if name not in views and name != "d_lse":
                    raise ArgumentTypeError(
                        f"{name} must be a GPU array, not None. The forward call returns the output and "
                        "the log-sum-exp if it has return_lse=True."
                    )
            call = BackwardCall(views, options, prepared_shape, deterministic, return_d_sinks)
            plan = None
            if call.queries.output_rows and call.batch:
                plan = plan_backward(call, self._exports, self._kernel.properties, self._table, self._choice)
            runner = remember(self._runners, key, _Runner(self._kernel, self._exports, call, plan))
        return tuple(map(scope.result, runner.run(scope, views, seed)))


class _Runner:
    """Runs one checked call, for arrays at any addresses."""

    def __init__(
        self, kernel: Kernel, exports: Exports, call: BackwardCall, plan: BackwardPlan | None
    ) -> None:
        self._kernel, self._dropout, self.plan = kernel, call.dropout, plan
        self._results = {f"d{name}": (call.arrays[name].shape, call.dtype) for name in "qkv"}
        if call.returns_d_sinks:
            self._results["d_sinks"] = (call.heads,), "float32"
        if plan:
            self._load(exports, call, plan)

    def _load(self, exports: Exports, call: BackwardCall, plan: BackwardPlan) -> None:
        kernel, tile, sizes = self._kernel, plan.tile, exports[ROWS_MODULE]
        requests = [main_request(tile, call.features), (ROWS_MODULE, call.features.constants())]
        if plan.workspace.mask_classes:
            requests.append(classifier_request(call.features.mask))
        main, rows, *_ = kernel.assemble(requests).wait()
        self._maps = _TensorMaps(kernel.compute_device, call, plan) if tile.is_wgmma else None
        self._main = main.function("backward").launch
        self._prepare, self._finish = rows.function("prepare").launch, rows.function("finish").launch
        self._geometry = Geometry(plan.grid, (tile.threads, 1, 1), tile.shared_bytes)
        self._rows_geometry = Geometry(plan.rows_grid, (sizes["threads"], 1, 1), sizes["shared_bytes"])
        self._classifier = None
        if call.mask and plan.workspace.mask_classes:
            require_launchable(call.mask)
            self._classifier = Classifier(Functions(kernel), call.features.mask)
            self._mask = call.mask
        self._problem_fields, self._gradient_fields = problem_fields(call, plan), gradient_fields(call, plan)
        self._offsets, self._workspace_bytes = {}, 0
        for name, size in plan.workspace._asdict().items():
            if size:
                self._offsets[name] = self._workspace_bytes
                self._workspace_bytes += round_up(size, _PART_ALIGNMENT)

    def run(self, scope: arrays.Scope, views: Mapping[str, ArrayView], seed: int | None) -> list[ArrayView]:
        dropout = dropout_block(self._dropout, views, seed) if self._dropout else _NO_DROPOUT
        results = {name: scope.empty(*layout) for name, layout in self._results.items()}
        stream = scope.stream
        if self.plan is None:  # with no query, every gradient is zero
            for view in results.values():
                if size := math.prod(view.shape) * ITEM_SIZES[view.dtype]:
                    self._kernel.compute_device.zero(view.pointer, size, stream)
            return list(results.values())

        workspace = scope.workspace(self._workspace_bytes)
        addresses = {name: view.pointer for name, view in (*views.items(), *results.items())}
        addresses |= {name: workspace + offset for name, offset in self._offsets.items()}
        blocks = (
            _pack_addresses(parameters.TENSORS, addresses)
            + _pack_addresses(parameters.OPTIONAL_ARRAYS, addresses)
            + self._problem_fields
            + _pack_addresses(GRADIENT_ADDRESSES, addresses)
            + self._gradient_fields
        )
        if self._classifier:
            self._classifier.run(
                self._mask, stream, source=addresses["mask"], classes=addresses["mask_classes"]
            )
        self._kernel.compute_device.zero(addresses["extremes"], self.plan.workspace.extremes, stream)
        self._prepare(blocks + dropout, *self._rows_geometry, stream)
        maps = self._maps.at(addresses) if self._maps else b""
        self._main(maps + blocks + dropout, *self._geometry, stream)
        self._finish(blocks, *self._rows_geometry, stream)
        return list(results.values())


class _TensorMaps:
    """TensorMaps in common/tma_pipeline.cuh, with d_out in the output's place."""

    def __init__(self, device: ComputeDevice, call: BackwardCall, plan: BackwardPlan) -> None:
        sizes = tensor_sizes(call, call.queries, call.keys, vector_d_out_strides(call, plan))
        rows, keys = plan.tile.rows, plan.tile.keys
        self._maps = {
            "q": (boxes_of(device, 1, rows), sizes.q),
            "k": (boxes_of(device, 1, keys), sizes.k),
            "v": (boxes_of(device, 1, keys), sizes.v),
            "d_out_copy" if plan.workspace.d_out_copy else "d_out": (boxes_of(device, 1, rows), sizes.out),
        }

    def at(self, addresses: Mapping[str, int]) -> bytes:
        return b"".join([boxes.at(addresses[name], sizes) for name, (boxes, sizes) in self._maps.items()])


def _pack_addresses(section: Section, addresses: Mapping[str, int]) -> bytes:
    return section.pack_in_order(*[addresses.get(name, 0) for name in section.types])
