"""The little that the planner needs to know about a call's keys and mask.

Lengths are rounded, so that a growing cache keeps its plan for many tokens.
"""

from typing import NamedTuple

_LEAST_STEP = 32


class KeySummary(NamedTuple):
    usual: int  # the length to plan for, by `planned_length`
    most: int  # the longest that a sequence can be, likewise
    strided: bool = False
    v_in_k: bool = False
    suits_tma: bool = True
    raw_mask_is_shared: bool = False  # between queries, heads or sequences


def planned_length(keys: int) -> int:
    """Round up to a multiple of 32, or by at most a sixteenth."""
    step = _LEAST_STEP if keys < 32 * _LEAST_STEP else 1 << keys.bit_length() - 5
    return -(-keys // step) * step
