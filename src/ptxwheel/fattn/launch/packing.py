"""Packs the parameters that several kernels take: a call's constant fields, dropout and a cache's scales."""

import math
from collections.abc import Mapping, Sequence

from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.check.formats import SCALE_NAMES, Row, require_scales
from ptxwheel.fattn.check.layout import Strides
from ptxwheel.fattn.check.options import Dropout
from ptxwheel.fattn.check.queries import Queries
from ptxwheel.fattn.check.scalars import Scalars, check_seed_number
from ptxwheel.fattn.launch import parameters

_pack_call = parameters.packer(
    *parameters.CALL_SECTIONS, packed=(parameters.VECTOR_STRIDES, parameters.SHAPES, parameters.OPTIONS)
)


class CallFields:
    """The fields of `Problem` between the mask's and the schedule. Most are packed once for all lengths."""

    def __init__(self, call: Call) -> None:
        slope_batch_stride, slope_head_stride = call.alibi_slopes.strides if call.alibi_slopes else (0, 0)
        self._vector_strides = parameters.VECTOR_STRIDES.pack(
            sink_stride=call.sinks.strides[0] if call.sinks else 0,
            slope_batch_stride=slope_batch_stride,
            slope_head_stride=slope_head_stride,
            **{f"{name}_stride": stride for name, stride in call.index_strides.items()},
        )
        self._shapes = parameters.SHAPES.pack(
            paging=parameters.paging_fields(call.paging),
            batch=call.batch,
            heads=call.heads,
            group=call.group,
            qk_size=call.qk_size,
            v_size=call.v_size,
        )
        self._options = parameters.OPTIONS.pack(
            window_left=call.window_left,
            window_right=call.window_right,
            sink_element=Element[call.sinks.dtype] if call.sinks else Element.none,
            ragged_keys=call.ragged_keys,
            clears_padding="out" not in call.arrays,
            unit=call.scoring.unit,
            log2_unit=call.scoring.unit * math.log2(math.e),
            inverse_unit=1 / call.scoring.unit,
            score_factor=call.scoring.factor,
        )

    def pack(self, queries: Queries, out_strides: Strides, lse_strides: Strides) -> bytes:
        rest = self._vector_strides, queries.output_rows, self._shapes, queries.rows, self._options
        return _pack_call(*queries.strides + out_strides + lse_strides + rest)


def dropout_block(dropout: Dropout, views: Mapping[str, ArrayView], seed: int | None) -> bytes:
    """The seed is `views["seed"]` if it is an array."""
    place = (views["seed"].pointer, 0) if "seed" in views else (0, check_seed_number(seed))
    return parameters.DROPOUT_FIELDS.pack_in_order(*place, *dropout)


def scales_block(
    rows: Sequence[Row], strides: Mapping[str, Strides], views: Mapping[str, ArrayView], scalars: Scalars
) -> bytes:
    """Empty if the cache is not quantised. `strides` and `views` hold the scales that are arrays."""
    numbers = scalars.k_scale, scalars.v_scale
    given = [name in views or number is not None for name, number in zip(SCALE_NAMES, numbers, strict=True)]
    require_scales(rows, given)
    if not any(row.format for row in rows):
        return b""
    return b"".join(
        parameters.HEAD_SCALE.pack_in_order(views[name].pointer, *strides[name], 0.0, 0)
        if name in views
        else parameters.HEAD_SCALE.pack_in_order(0, 0, 0, number or 0.0, 0)
        for name, number in zip(SCALE_NAMES, numbers, strict=True)
    )


def variant_block(call: Call, views: Mapping[str, ArrayView], scalars: Scalars) -> bytes:
    """The second parameter block, which the modules for dropout and for quantised caches take."""
    scales = scales_block((call.k_row, call.v_row), call.scale_strides, views, scalars)
    return dropout_block(call.dropout, views, scalars.seed) if call.dropout else scales
