"""Explicit masks, one for all heads, each prepared once."""

from functools import partial

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, race
from benchmarks.gpu.results import OURS, Row, Table

LENGTH, HEADS, HEAD_SIZE = 8192, 16, 128
RAW, BY_OPTION = f"{OURS}, raw mask", f"{OURS}, causal= and window="
OVER_OPTION, UNDER_FLEX = "prepared ÷ option", "FlexAttention ÷ prepared"


def causal(query, key):
    return key <= query


def patterns():
    """Each one's name, rule, and the options that give it with no mask."""
    span = LENGTH // 8
    return (
        ("causal", causal, {"causal": True}),
        (f"causal window of {span:,}", lambda q, k: (k <= q) & (q - k < span), {"window": (span - 1, 0)}),
        ("8 causal documents", lambda q, k: (k <= q) & (q // span == k // span), None),
    )


def run(rig):
    table, fattn = Table("Explicit masks", "µs per call"), rig.kernel()
    tensors = rig.random(3, 1, LENGTH, HEADS, HEAD_SIZE).unbind()
    positions = torch.arange(LENGTH, device=rig.device)
    for name, visible, options in patterns():
        row, mask = Row(name), visible(positions[:, None], positions)
        bias = torch.where(mask, 0, -torch.inf).bfloat16()[None, None]
        calls = {
            OURS: partial(fattn, *tensors, mask=fattn.prepare_mask(mask)),
            RAW: partial(fattn, *tensors, mask=mask),
            **({BY_OPTION: partial(fattn, *tensors, **options)} if options else {}),
            peers.CUDNN: partial(peers.sdpa, peers.CUDNN, *tensors, attn_mask=bias),
            peers.FLEX: partial(peers.flex(rig, visible, LENGTH), *tensors),
        }
        times = race(rig, row, calls, Expected(*tensors, visible))
        row.values = {contender: 1e6 * seconds for contender, seconds in times.items()}
        row.compare(OVER_OPTION, OURS, BY_OPTION)
        row.compare(UNDER_FLEX, peers.FLEX, OURS)
        table.rows.append(row)
    table.require(OVER_OPTION, most=1.15, among=[row for row in table.rows if BY_OPTION in row.values])
    table.require(UNDER_FLEX, least=1.25)
    return [table]
