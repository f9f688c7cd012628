"""Tuning tables: for each kind of call, the choice that was measured to be fastest on one GPU."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ptxwheel.fattn.check.call import Call
from ptxwheel.fattn.check.features import Features
from ptxwheel.fattn.check.options import UNLIMITED
from ptxwheel.fattn.planning.choice import Choice
from ptxwheel.fattn.planning.shape import KeySummary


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
    def of(cls, call: Call, keys: KeySummary, features: Features) -> "CallKind":
        queries = call.usual_queries
        return cls(
            *(call.dtype, call.qk_size, call.v_size, call.heads, call.kv_heads),
            options=options_of(features),
            causal=call.window_right < UNLIMITED and queries > 1,  # a lone query sees the same either way
            window=nearest_power_of_two(call.window_left + 1) if call.window_left < UNLIMITED else 0,
            batch=nearest_power_of_two(call.batch),
            queries=nearest_power_of_two(queries),
            keys=nearest_power_of_two(keys.usual),
        )


class Winner(NamedTuple):
    module: str
    rows: int
    slots: int
    splits: int
    unsplit_blocks: int  # of the call that was measured

    def choice_for(self, unsplit_blocks: int | None = None) -> Choice:
        """A call of the same kind may have a larger or smaller batch. It keeps the number of blocks."""
        splits = self.splits
        if unsplit_blocks and splits > 1:
            splits = max(1, splits * self.unsplit_blocks // unsplit_blocks)
        return Choice(module=self.module, rows=self.rows, slots=self.slots, splits=splits)


Table = Mapping[CallKind, Winner]


def options_of(features: Features) -> str:
    constants = (features.constants() | {"DROPOUT": features.dropout}).items()
    return " ".join(f"{name}={int(value)}" for name, value in constants if value and name != "BFLOAT")


def nearest_power_of_two(count: int) -> int:
    return 1 << round(math.log2(max(count, 1)))
