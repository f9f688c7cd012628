"""Packs the fields of `Problem` that stay the same while a cache grows."""

import math

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Element
from ptxwheel.fattn.launch import parameters


def call_fields(call: Call) -> bytes:
    slope_batch_stride, slope_head_stride = call.alibi_slopes.strides if call.alibi_slopes else (0, 0)
    return parameters.CALL.pack(
        q_strides=call.q.strides,
        out_strides=call.out.strides,
        lse_strides=parameters.lse_strides(call.lse),
        sink_stride=call.sinks.strides[0] if call.sinks else 0,
        slope_batch_stride=slope_batch_stride,
        slope_head_stride=slope_head_stride,
        **{f"{name}_stride": stride for name, stride in call.index_strides.items()},
        output_rows=call.output_rows,
        paging=parameters.paging_fields(call.paging),
        batch=call.batch,
        heads=call.heads,
        group=call.group,
        qk_size=call.qk_size,
        v_size=call.v_size,
        q_rows=call.q_rows,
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
