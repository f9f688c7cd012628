"""The second parameter block, which the modules for dropout and for quantised caches take."""

from collections.abc import Mapping, Sequence

from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.dropout import Dropout, check_seed_number
from ptxwheel.fattn.check.formats import SCALE_NAMES, Row, require_scales
from ptxwheel.fattn.check.layout import Strides
from ptxwheel.fattn.check.scalars import Scalars
from ptxwheel.fattn.launch import parameters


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
    scales = scales_block((call.k_row, call.v_row), call.scale_strides, views, scalars)
    return dropout_block(call.dropout, views, scalars.seed) if call.dropout else scales
