"""Prefill at a fixed number of tokens and a fixed model width."""

import itertools
from functools import partial
from typing import NamedTuple

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, race
from benchmarks.gpu.masks import causal as is_causal
from benchmarks.gpu.results import OURS, Row, Table, rows_where


class Case(NamedTuple):
    head_size: int
    causal: bool
    length: int
    tokens: int = 16384
    width: int = 2048

    @property
    def name(self):
        return f"head size {self.head_size}, length {self.length:,}{', causal' * self.causal}"

    @property
    def shape(self):
        return self.tokens // self.length, self.length, self.width // self.head_size, self.head_size

    @property
    def operations(self):
        return 4 * self.tokens * self.length * self.width / (1 + self.causal)

    @property
    def is_wide(self):
        return self.head_size > 256


CASES = [Case(*each) for each in itertools.product((64, 128, 256, 512), (False, True), (1024, 4096, 16384))]
QUICK = [Case(128, True, 4096), Case(64, False, 4096), Case(512, True, 4096)]
ON_MMA = f"{OURS}, target 8.0"
PEERS = (peers.CUDNN, peers.FLASH, peers.EFFICIENT, peers.FLEX)
OVER_CUDNN, OVER_BEST, MMA_OVER_FLASH = "ours ÷ cuDNN", "ours ÷ best peer", "target 8.0 ÷ FlashAttention-2"
ON_TCGEN05, OVER_FLASH_4 = f"{OURS}, tcgen05", "tcgen05 ÷ flash-attn-4"


def measure(rig, case):
    row, kernels = Row(case.name), {OURS: rig.kernel()}
    if kernels[OURS].arch.major >= 8:
        kernels[ON_MMA] = rig.kernel("8.0")
    if kernels[OURS].addons and case.head_size <= 128:
        kernels[ON_TCGEN05] = forced = rig.kernel()
        forced.planner = forced.planner.trusting()  # the supervisor survives a hang
        forced.override(family="tcgen05")
    tensors, visible = rig.random(3, *case.shape).unbind(), is_causal if case.causal else None
    calls = {name: partial(kernel, *tensors, causal=case.causal) for name, kernel in kernels.items()}
    calls |= {name: partial(peers.sdpa, name, *tensors, is_causal=case.causal) for name in PEERS[:-1]}
    calls[peers.FLEX] = partial(peers.flex(rig, visible, case.length), *tensors)
    if ON_TCGEN05 in kernels:
        calls[peers.FLASH_4] = partial(peers.flash_attn_4, *tensors, case.causal)
    for name, seconds in race(rig, row, calls, Expected(*tensors, visible)).items():
        row.values[name] = case.operations / seconds / 1e12
    if case.is_wide:
        row.compare(OVER_BEST, OURS, row.best(PEERS, max))
    else:
        row.compare(OVER_CUDNN, OURS, peers.CUDNN)
        row.compare(MMA_OVER_FLASH, ON_MMA, peers.FLASH)
        row.compare(OVER_FLASH_4, ON_TCGEN05, peers.FLASH_4)
    return row


def tabulate(rows):
    usual = Table("Prefill", "TFLOP/s", rows_where(rows, lambda case: not case.is_wide))
    usual.require(OVER_CUDNN, least=1.0, mean=True)
    usual.require(OVER_CUDNN, least=0.9)
    usual.require(MMA_OVER_FLASH, least=0.95, mean=True)
    usual.require(OVER_FLASH_4, least=0.9, mean=True, among=[r for r in usual.rows if ON_TCGEN05 in r.values])
    wide = Table("Prefill, head size 512", "TFLOP/s", rows_where(rows, lambda case: case.is_wide))
    wide.require(OVER_BEST, least=3.0)
    return usual, wide
