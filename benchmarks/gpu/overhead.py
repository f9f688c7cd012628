"""What a call costs besides its kernels: time on the host, and memory on the device."""

import statistics
import time
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, admit
from benchmarks.gpu.masks import causal
from benchmarks.gpu.results import OURS, Row, Table, rows_where
from benchmarks.gpu.supervisor import EVERY_PEER
from ptxwheel.flash_attn import flash_attn_func
from ptxwheel.torch import scaled_dot_product_attention

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
REPEATS = 100  # so few that the launch queue never fills and makes the host wait
TORCH, ALLOWED = "PyTorch", "allowed"
OVER_TORCH, OVER_ALLOWED = "ours ÷ PyTorch", "ours ÷ allowed"
_MASK_TILE = 64


class HostCase(NamedTuple):
    queries: int
    keys: int

    @property
    def name(self):
        return f"{self.queries:,} x {self.keys:,}"


class MemoryCase(NamedTuple):
    queries: int
    keys: int
    splits: int
    masked: bool

    @property
    def name(self):
        return f"{self.queries:,} x {self.keys:,}, splits: {self.splits}{', raw mask' * self.masked}"


CASES = (
    HostCase(1, 4096),
    HostCase(256, 256),
    MemoryCase(8192, 8192, 1, False),
    MemoryCase(8192, 8192, 1, True),
    MemoryCase(1, 32768, 32, False),
)
QUICK = CASES[0], CASES[-1]


def measure(rig, case):
    return (host_time if isinstance(case, HostCase) else extra_memory)(rig, Row(case.name), *case)


def tabulate(rows):
    host = Table("Host time of a repeated call", "µs", rows_where(rows, lambda case: type(case) is HostCase))
    host.require(OVER_TORCH, most=1.0)
    memory = Table("Extra device memory", "kB", rows_where(rows, lambda case: type(case) is MemoryCase))
    memory.require(OVER_ALLOWED, most=1.0)
    return host, memory


def _tensors(rig, queries, keys):
    return rig.random(1, queries, HEADS, HEAD_SIZE), *rig.random(2, 1, keys, KV_HEADS, HEAD_SIZE)


@torch.inference_mode()
def host_time(rig, row, queries, keys):
    fattn, tensors = rig.kernel(), _tensors(rig, queries, keys)
    transposed, expected = [x.transpose(1, 2) for x in tensors], Expected(*tensors)
    direct = {OURS: partial(fattn, *tensors), f"{OURS}.flash_attn": partial(flash_attn_func, *tensors)}
    heads_second = {
        f"{OURS}.torch": partial(scaled_dot_product_attention, *transposed, enable_gqa=True),
        TORCH: partial(torch.nn.functional.scaled_dot_product_attention, *transposed, enable_gqa=True),
    }
    calls = {name: call for name, call in direct.items() if admit(rig, row, name, call, expected)}
    for name, call in heads_second.items():
        if admit(rig, row, name, lambda call=call: call().transpose(1, 2), expected):
            calls[name] = call
    samples = {name: [] for name in calls}
    with rig.running(EVERY_PEER):
        for _ in range(rig.samples):
            for name, call in calls.items():
                rig.synchronize()
                started = time.perf_counter()
                for _ in range(REPEATS):
                    call()
                samples[name].append((time.perf_counter() - started) / REPEATS)
    row.values = {name: 1e6 * statistics.median(times) for name, times in samples.items()}
    row.compare(OVER_TORCH, OURS, TORCH)
    return row


def extra_memory(rig, row, queries, keys, splits, masked):
    fattn, tensors = rig.kernel(), _tensors(rig, queries, keys)
    mask = None
    if masked:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=rig.device).tril()
    expected = Expected(*tensors, causal if masked else None)
    calls = {
        OURS: partial(fattn, *tensors, mask=mask, num_splits=splits),
        peers.FLASH: partial(peers.sdpa, peers.FLASH, *tensors, attn_mask=mask),
    }
    for name, call in calls.items():
        if admit(rig, row, name, call, expected):
            with rig.running(name):
                row.values[name] = rig.extra_bytes(call) / 1e3
    # For each split an fp32 row with its maximum and sum, a byte for each tile of a mask, and a counter.
    partials = (splits > 1) * splits * queries * HEADS * (HEAD_SIZE + 2) * 4
    row.values[ALLOWED] = (partials + masked * -(-queries // _MASK_TILE) * -(-keys // _MASK_TILE) + 4) / 1e3
    row.compare(OVER_ALLOWED, OURS, ALLOWED)
    return row
