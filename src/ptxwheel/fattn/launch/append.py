"""Launches the kernel that appends new keys and values to a cache."""

from collections.abc import Mapping

from ptxwheel import arrays
from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.append import AppendCall, CacheOverlaps
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.layout import MAX_COUNT, ArrayLayout
from ptxwheel.fattn.check.scalars import Scalars
from ptxwheel.fattn.launch.modules import Functions, Geometry, append_request
from ptxwheel.fattn.launch.packing import scales_block
from ptxwheel.fattn.launch.parameters import (
    APPEND,
    APPEND_ADDRESSES,
    APPEND_FIELDS,
    NO_STRIDES,
    paging_fields,
)

_PLACES = APPEND_ADDRESSES.places
_MAX_GRID_Y = 65535


class Appender:
    """Runs one checked call, for arrays at any addresses."""

    def __init__(self, functions: Functions, call: AppendCall, views: Mapping[str, ArrayView]) -> None:
        self._call, self._overlaps = call, CacheOverlaps(call, views)
        name, _ = request = append_request(call.dtype, call.quantised)
        self._launch = functions.launcher_of(request, "append")
        grid = (call.batch * call.tokens, max(1, min(call.kv_heads + call.heads, _MAX_GRID_Y)), 1)
        self._geometry = Geometry(grid, block=(functions.exports(name)["threads"], 1, 1))
        self._fields = _fields(call) + APPEND.padding

    def run(
        self, scope: arrays.Scope, views: Mapping[str, ArrayView], q: object, scalars: Scalars | None
    ) -> tuple[object, object]:
        call, addresses = self._call, [0] * len(_PLACES)
        scales = b""
        if scalars or call.quantised:
            scales = scales_block(call.rows, call.scale_strides, views, scalars or Scalars())
        self._overlaps.refuse(views, scalars)
        for name, view in views.items():
            if name in _PLACES:  # the others are scales
                addresses[_PLACES[name]] = view.pointer
        lengths = scope.empty((call.batch,), "int32")
        addresses[_PLACES["new_lengths"]] = lengths.pointer
        rotated = scope.empty(call.q.shape, call.dtype) if call.q else None
        addresses[_PLACES["rotated_q"]] = rotated.pointer if rotated else 0
        if call.batch:
            block = APPEND_ADDRESSES.pack_in_order(*addresses) + self._fields + scales
            self._launch(block, *self._geometry, scope.stream)
        return scope.result(rotated) if rotated else q, scope.result(lengths)


def _fields(call: AppendCall) -> bytes:
    absent = ArrayLayout("", (0, 0), (0, 0), "none")
    cos, sin = call.arrays.get("rotary_cos", absent), call.arrays.get("rotary_sin", absent)
    return APPEND_FIELDS.pack(
        **{f"{name}_strides": call.arrays[name].strides for name in ("k", "v", "k_cache", "v_cache")},
        q_strides=call.q.strides if call.q else NO_STRIDES,
        rotated_q_strides=ArrayLayout.contiguous("q", call.q.shape, call.dtype).strides
        if call.q
        else NO_STRIDES,
        cos_row_stride=cos.strides[0],
        cos_column_stride=cos.strides[1],
        sin_row_stride=sin.strides[0],
        sin_column_stride=sin.strides[1],
        kv_lengths_stride=call.kv_lengths_stride,
        kv_batch_index_stride=call.kv_batch_index_stride,
        paging=paging_fields(call.paging),
        tokens=call.tokens,
        queries=call.queries,
        new_keys=call.new_keys,
        heads=call.heads,
        kv_heads=call.kv_heads,
        qk_size=call.qk_size,
        v_size=call.v_size,
        kv_batch=call.sequences,
        capacity=call.capacity,
        rotary_pairs=cos.shape[1],
        rotary_positions=min(cos.shape[0], MAX_COUNT),
        rotary_element=Element[cos.dtype],
        interleaved=call.interleaved,
        queries_in_sequence=call.queries_in_sequence,
    )
