"""Prefill at a fixed number of tokens and a fixed model width."""

import itertools
from functools import partial

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, race
from benchmarks.gpu.masks import causal as is_causal
from benchmarks.gpu.results import OURS, Row, Table

TOKENS, WIDTH = 16384, 2048
HEAD_SIZES, LENGTHS = (64, 128, 256, 512), (1024, 4096, 16384)
ON_MMA = f"{OURS}, target 8.0"
PEERS = (peers.CUDNN, peers.FLASH, peers.EFFICIENT, peers.FLEX)
OVER_CUDNN, OVER_BEST, MMA_OVER_FLASH = "ours ÷ cuDNN", "ours ÷ best peer", "target 8.0 ÷ FlashAttention-2"


def run(rig):
    kernels = {OURS: rig.kernel()}
    if kernels[OURS].arch.major >= 8:
        kernels[ON_MMA] = rig.kernel("8.0")
    usual, wide = Table("Prefill", "TFLOP/s"), Table("Prefill, head size 512", "TFLOP/s")
    for head_size, causal, length in itertools.product(HEAD_SIZES, (False, True), LENGTHS):
        row = measure(rig, kernels, head_size, causal, length)
        if head_size > 256:
            row.compare(OVER_BEST, OURS, row.best(PEERS, max))
            wide.rows.append(row)
        else:
            row.compare(OVER_CUDNN, OURS, peers.CUDNN)
            row.compare(MMA_OVER_FLASH, ON_MMA, peers.FLASH)
            usual.rows.append(row)
    usual.require(OVER_CUDNN, least=1.0, mean=True)
    usual.require(OVER_CUDNN, least=0.9)
    usual.require(MMA_OVER_FLASH, least=0.95, mean=True)
    wide.require(OVER_BEST, least=3.0)
    return usual, wide


def measure(rig, kernels, head_size, causal, length):
    row = Row(f"head size {head_size}, length {length:,}{', causal' * causal}")
    tensors = rig.random(3, TOKENS // length, length, WIDTH // head_size, head_size).unbind()
    visible = is_causal if causal else None
    calls = {name: partial(kernel, *tensors, causal=causal) for name, kernel in kernels.items()}
    calls |= {name: partial(peers.sdpa, name, *tensors, is_causal=causal) for name in PEERS[:-1]}
    calls[peers.FLEX] = partial(peers.flex(rig, visible, length), *tensors)
    operations = 4 * TOKENS * length * WIDTH / (1 + causal)
    for name, seconds in race(rig, row, calls, Expected(*tensors, visible)).items():
        row.values[name] = operations / seconds / 1e12
    return row
