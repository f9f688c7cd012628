"""The second parameter block, which the modules for dropout and for quantised caches take."""

from collections.abc import Mapping

from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.dropout import Dropout, check_seed_number
from ptxwheel.fattn.launch import parameters


def dropout_block(dropout: Dropout, views: Mapping[str, ArrayView], seed: int | None) -> bytes:
    """The seed is `views["seed"]` if it is an array."""
    place = (views["seed"].pointer, 0) if "seed" in views else (0, check_seed_number(seed))
    return parameters.DROPOUT_FIELDS.pack_in_order(*place, *dropout)
