"""Explicit masks, one for all heads, each prepared once."""

from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, race
from benchmarks.gpu.results import OURS, Row, Table, rows_where
from ptxwheel.torch import prepare_mask

RAW, BY_OPTION = f"{OURS}, raw mask", f"{OURS}, causal= and window="
SPARSE, SPARSE_UNDER_FLEX = f"{OURS}, BlockMask", "FlexAttention ÷ BlockMask"
OVER_OPTION, UNDER_FLEX = "prepared ÷ option", "FlexAttention ÷ prepared"


def causal(query, key):
    return key <= query


class Case(NamedTuple):
    pattern: str
    length: int = 8192
    heads: int = 16
    head_size: int = 128

    @property
    def span(self):
        """Of a window or a document."""
        return self.length // 8

    @property
    def name(self):
        names = {"window": f"causal window of {self.span:,}", "documents": "8 causal documents"}
        return names.get(self.pattern, self.pattern)

    @property
    def rule(self):
        span = self.span
        return {
            "causal": causal,
            "window": lambda q, k: (k <= q) & (q - k < span),
            "documents": lambda q, k: (k <= q) & (q // span == k // span),
        }[self.pattern]

    @property
    def options(self):
        """Those that give the pattern with no mask, if any do."""
        return {"causal": {"causal": True}, "window": {"window": (self.span - 1, 0)}}.get(self.pattern)


CASES = Case("causal"), Case("window"), Case("documents")
QUICK = CASES[1:2]


def measure(rig, case):
    row, fattn, visible = Row(case.name), rig.kernel(), case.rule
    tensors = rig.random(3, 1, case.length, case.heads, case.head_size).unbind()
    positions = torch.arange(case.length, device=rig.device)
    mask = visible(positions[:, None], positions)
    bias = torch.where(mask, 0, -torch.inf).bfloat16()[None, None]
    blocks = create_block_mask(lambda b, h, q, k: visible(q, k), None, None, *mask.shape, device=rig.device)
    calls = {
        OURS: partial(fattn, *tensors, mask=fattn.prepare_mask(mask)),
        SPARSE: partial(fattn, *tensors, mask=prepare_mask(blocks)),
        RAW: partial(fattn, *tensors, mask=mask),
        **({BY_OPTION: partial(fattn, *tensors, **case.options)} if case.options else {}),
        peers.CUDNN: partial(peers.sdpa, peers.CUDNN, *tensors, attn_mask=bias),
        peers.FLEX: partial(peers.flex(rig, visible, case.length), *tensors),
    }
    times = race(rig, row, calls, Expected(*tensors, visible))
    row.values = {contender: 1e6 * seconds for contender, seconds in times.items()}
    row.compare(OVER_OPTION, OURS, BY_OPTION)
    row.compare(UNDER_FLEX, peers.FLEX, OURS)
    row.compare(SPARSE_UNDER_FLEX, peers.FLEX, SPARSE)
    return row


def tabulate(rows):
    table = Table("Explicit masks", "µs per call", list(rows.values()))
    table.require(OVER_OPTION, most=1.15, among=rows_where(rows, lambda case: case.options))
    table.require(UNDER_FLEX, least=1.25)
    table.require(SPARSE_UNDER_FLEX, least=1.25)
    return [table]
