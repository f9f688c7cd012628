"""The little that the planner and a tuning table know about a call's lengths.

Lengths are rounded, so that a growing cache keeps its plan for many tokens, and prompts share theirs.
"""

import math
from typing import NamedTuple

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.check.options import UNLIMITED

_LEAST_STEP = 32


class QuerySummary(NamedTuple):
    """Each length is that of `Queries`, by `planned_queries`."""

    rows: int
    mean: int
    usual: int
    strided: bool = False
    suits_tma: bool = True
    out_strided: bool = False
    out_suits_tma: bool = True

    def output_rows(self, call: Call) -> int:
        return call.q_batch * self.rows * call.heads


class KeySummary(NamedTuple):
    usual: int  # the length to plan for, by `planned_length`
    most: int  # the longest that a sequence can be, likewise
    strided: bool = False
    v_in_k: bool = False
    suits_tma: bool = True
    raw_mask_is_shared: bool = False  # between queries, heads or sequences
    may_pass_usual: bool = False  # the caller did not name the longest


def planned_length(keys: int) -> int:
    """Round up to a multiple of 32, or by at most a sixteenth."""
    step = _LEAST_STEP if keys < 32 * _LEAST_STEP else 1 << keys.bit_length() - 5
    return -(-keys // step) * step


def planned_queries(rows: int) -> int:
    """Round up by at most a sixteenth. The few queries of a decode stay exact."""
    if rows <= _LEAST_STEP:
        return rows
    step = 1 << rows.bit_length() - 5
    return -(-rows // step) * step


class CallKind(NamedTuple):
    """The calls that share an entry. The last four sizes are rounded to the nearest power of two."""

    dtype: str
    qk_size: int
    v_size: int
    heads: int
    kv_heads: int
    options: str  # the JIT-time constants that are on
    causal: bool
    window: int  # 0 for none
    batch: int
    queries: int
    keys: int

    @classmethod
    def of(cls, call: Call, queries: QuerySummary, keys: KeySummary, features: Features) -> "CallKind":
        return cls(
            *(call.dtype, call.qk_size, call.v_size, call.heads, call.kv_heads),
            options=options_of(features),
            causal=call.window_right < UNLIMITED and queries.usual > 1,  # a lone query sees every key
            window=nearest_power_of_two(call.window_left + 1) if call.window_left < UNLIMITED else 0,
            batch=nearest_power_of_two(call.batch),
            queries=nearest_power_of_two(queries.usual),
            keys=nearest_power_of_two(keys.usual),
        )


def options_of(features: Features) -> str:
    constants = (features.constants() | {"DROPOUT": features.dropout}).items()
    return " ".join(f"{name}={int(value)}" for name, value in constants if value and name != "BFLOAT")


def nearest_power_of_two(count: int) -> int:
    return 1 << round(math.log2(max(count, 1)))
