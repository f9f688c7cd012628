"""What a call costs besides its kernels: time on the host, and memory on the device."""

import statistics
import time
from functools import partial

import torch

from benchmarks.gpu import peers
from benchmarks.gpu.checking import Expected, admit
from benchmarks.gpu.masks import causal
from benchmarks.gpu.results import OURS, Row, Table
from ptxwheel.flash_attn import flash_attn_func
from ptxwheel.torch import scaled_dot_product_attention

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
HOST_CASES = ((1, 4096), (256, 256))  # queries, keys
MEMORY_CASES = ((8192, 8192, 1, False), (8192, 8192, 1, True), (1, 32768, 32, False))  # ..., splits, masked
REPEATS = 100  # so few that the launch queue never fills and makes the host wait
TORCH, ALLOWED = "PyTorch", "allowed"
OVER_TORCH, OVER_ALLOWED = "ours ÷ PyTorch", "ours ÷ allowed"
_MASK_TILE = 64


def run(rig):
    fattn = rig.kernel()
    host, memory = Table("Host time of a repeated call", "µs"), Table("Extra device memory", "kB")
    host.rows = [host_time(rig, fattn, *case) for case in HOST_CASES]
    host.require(OVER_TORCH, most=1.0)
    memory.rows = [extra_memory(rig, fattn, *case) for case in MEMORY_CASES]
    memory.require(OVER_ALLOWED, most=1.0)
    return host, memory


def _tensors(rig, queries, keys):
    return rig.random(1, queries, HEADS, HEAD_SIZE), *rig.random(2, 1, keys, KV_HEADS, HEAD_SIZE)


@torch.inference_mode()
def host_time(rig, fattn, queries, keys):
    row, tensors = Row(f"{queries:,} x {keys:,}"), _tensors(rig, queries, keys)
    transposed, expected = [x.transpose(1, 2) for x in tensors], Expected(*tensors)
    direct = {OURS: partial(fattn, *tensors), f"{OURS}.flash_attn": partial(flash_attn_func, *tensors)}
    heads_second = {
        f"{OURS}.torch": partial(scaled_dot_product_attention, *transposed, enable_gqa=True),
        TORCH: partial(torch.nn.functional.scaled_dot_product_attention, *transposed, enable_gqa=True),
    }
    calls = {name: call for name, call in direct.items() if admit(row, name, call, expected)}
    for name, call in heads_second.items():
        if admit(row, name, lambda call=call: call().transpose(1, 2), expected):
            calls[name] = call
    samples = {name: [] for name in calls}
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


def extra_memory(rig, fattn, queries, keys, splits, masked):
    row = Row(f"{queries:,} x {keys:,}, splits: {splits}{', raw mask' * masked}")
    tensors = _tensors(rig, queries, keys)
    mask = None
    if masked:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=rig.device).tril()
    expected = Expected(*tensors, causal if masked else None)
    calls = {
        OURS: partial(fattn, *tensors, mask=mask, num_splits=splits),
        peers.FLASH: partial(peers.sdpa, peers.FLASH, *tensors, attn_mask=mask),
    }
    for name, call in calls.items():
        if admit(row, name, call, expected):
            row.values[name] = rig.extra_bytes(call) / 1e3
    # For each split an fp32 row with its maximum and sum, a byte for each tile of a mask, and a counter.
    partials = (splits > 1) * splits * queries * HEADS * (HEAD_SIZE + 2) * 4
    row.values[ALLOWED] = (partials + masked * -(-queries // _MASK_TILE) * -(-keys // _MASK_TILE) + 4) / 1e3
    row.compare(OVER_ALLOWED, OURS, ALLOWED)
    return row
