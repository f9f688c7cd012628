"""Packs the backward kernels' parameter blocks, apart from their addresses."""

import math

from ptxwheel.fattn.check.backward import BackwardCall
from ptxwheel.fattn.check.layout import ArrayLayout, Strides
from ptxwheel.fattn.launch import parameters
from ptxwheel.fattn.launch.packing import CallFields
from ptxwheel.fattn.launch.parameters import (
    ADDRESS,
    FLOAT32,
    INT32,
    INT64,
    NO_STRIDES,
    STRIDES,
    UINT32,
    ParameterBlock,
    Section,
)
from ptxwheel.fattn.planning.backward import BackwardPlan

# Gradients, in backward/gradients.cuh.
GRADIENT_ADDRESSES = Section(
    (ADDRESS, "d_out d_lse dq dk dv d_sinks"),
    (ADDRESS, "row_terms row_maxima extremes dq_sums dk_partials dv_partials d_out_copy sink_terms"),
)
GRADIENT_FIELDS = Section(
    (STRIDES, "d_out_strides d_lse_strides dq_strides dk_strides dv_strides vector_d_out_strides"),
    (INT64, "dq_copy_bytes dk_elements dv_elements"),
    (UINT32, "dq_block_bytes"),
    (INT32, "kv_heads tokens head_packs row_blocks sequence_blocks dq_copies key_step finds_sequence"),
    (INT32, "strided_outputs for_wgmma"),
    (FLOAT32, "dv_scale dqk_scale"),
)
GRADIENTS = ParameterBlock("Gradients", GRADIENT_ADDRESSES, GRADIENT_FIELDS)


def problem_fields(call: BackwardCall, plan: BackwardPlan) -> bytes:
    keys, mask = call.keys, call.mask
    schedule = dict.fromkeys(parameters.SCHEDULE.types, 0) | {
        "packed_heads": parameters.divisor(plan.tile.packed_heads(call.group)),
        "row_tiles": plan.key_shares,
        "splits": plan.splits,
        "key_ranges": plan.key_ranges,
        "section_ranges": plan.section_ranges,
        "work_items": plan.work_items,
    }
    return (
        parameters.KEYS.pack_in_order(*keys.strides, keys.rows, keys.batch, call.max_queries, call.max_keys)
        + parameters.MASK.pack_in_order(*(mask.strides + mask.class_strides if mask else 2 * NO_STRIDES))
        + CallFields(call).pack(call.queries, call.out.strides, parameters.lse_strides(call.lse))
        + parameters.SCHEDULE.pack(**schedule)
        + parameters.PROBLEM.padding
    )


def vector_d_out_strides(call: BackwardCall, plan: BackwardPlan) -> Strides:
    """Those of the d_out that the main kernel reads, which may be a copy."""
    copy = ArrayLayout.contiguous("d_out", call.d_out.shape, call.dtype)
    return (copy if plan.workspace.d_out_copy else call.d_out).strides


def gradient_fields(call: BackwardCall, plan: BackwardPlan) -> bytes:
    dq_copy_bytes = plan.workspace.dq_sums // plan.dq_copies
    fields = GRADIENT_FIELDS.pack(
        d_out_strides=call.d_out.strides,
        d_lse_strides=parameters.lse_strides(call.d_lse) if call.d_lse else NO_STRIDES,
        dq_strides=call.dq.strides,
        dk_strides=call.dk.strides,
        dv_strides=call.dv.strides,
        vector_d_out_strides=vector_d_out_strides(call, plan),
        dq_copy_bytes=dq_copy_bytes,
        dq_block_bytes=dq_copy_bytes // (plan.head_packs * plan.row_blocks),
        dk_elements=math.prod(call.dk.shape),
        dv_elements=math.prod(call.dv.shape),
        kv_heads=call.kv_heads,
        tokens=call.queries.output_rows // call.heads,
        head_packs=plan.head_packs,
        row_blocks=plan.row_blocks,
        sequence_blocks=plan.sequence_blocks,
        dq_copies=plan.dq_copies,
        key_step=plan.key_step,
        finds_sequence=plan.finds_sequence,
        strided_outputs=bool(plan.workspace.d_out_copy) or not call.out.has_vector_rows,
        for_wgmma=plan.tile.is_wgmma,
        dv_scale=call.dropout.keep_scale if call.dropout else 1.0,
        dqk_scale=call.scoring.unit * call.scoring.factor,
    )
    return fields + GRADIENTS.padding
