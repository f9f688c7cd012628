"""A causal window as a sparse mask: its memory, and its instructions beside `window=` on the CPU device."""

import argparse
import sys
import time

import torch
from torch.nn.attention.flex_attention import BlockMask

from benchmarks.measuring import run_parts
from ptxwheel import cpu, load_kernel
from ptxwheel.torch import prepare_mask

LENGTH, WINDOW, BLOCK = 131072, 1024, 128
MOST_BYTES, MOST_OVER_OPTION = 128e6, 1.15


def causal_window(length, window, queries=None):
    """For the last queries. `create_block_mask` would evaluate every pair of a query and a key."""
    first, reach = length - (queries or length), window // BLOCK
    diagonal = torch.arange(first // BLOCK, length // BLOCK, dtype=torch.int32)[None, None]
    partial = torch.stack([diagonal, (diagonal - reach).clamp(min=0)], -1)
    full = (diagonal[..., None] - torch.arange(1, reach, dtype=torch.int32)).clamp(min=0)
    return BlockMask.from_kv_blocks(
        1 + (diagonal >= reach).int(), partial, diagonal.clamp(max=reach - 1), full, BLOCK,
        lambda b, h, q, k: (k <= q + first) & (q + first - k < window),
        seq_lengths=(length - first, length), compute_q_blocks=False,
    )  # fmt: skip


def memory(options):
    blocks = causal_window(LENGTH, WINDOW)
    prepare_mask(causal_window(2 * WINDOW, WINDOW))  # so that imports are not counted
    started = time.process_time()
    prepared = prepare_mask(blocks)
    seconds = time.process_time() - started
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        prepare_mask(blocks)
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in changes]).cumsum(0).max().item()
    held = prepared.values.nbytes + prepared.classes.nbytes
    print(
        f"Length {LENGTH:,}: {peak / 1e6:.1f} MB and {seconds:.2f} s to prepare, {held / 1e6:.1f} MB to hold"
    )
    return {f"Under {MOST_BYTES / 1e6:.0f} MB": peak < MOST_BYTES}


def count(fattn, queries, keys, size, backward, **masking):
    q, k = [torch.zeros(1, length, 1, size, dtype=torch.float16) for length in (queries, keys)]
    with cpu.counting() as counts:
        out, lse = fattn(q, k, k, num_splits=1, return_lse=True, **masking)
    if backward:
        with cpu.counting() as counts:
            fattn.backward(out, q, k, k, out, lse, **masking)
    return counts.instructions


def instructions(options):
    """The forward pass takes the last queries of the whole length, and the backward pass a short square."""
    worst = 0
    print("| GPU | Head size | Forward | Backward |\n" + "|---" * 4 + "|")
    for arch in ("8.0", "9.0"):
        fattn = load_kernel("fattn", device="cpu", arch=arch)
        for size in (64, 128):
            ratios = []
            for queries, keys, backward in ((768, LENGTH, False), (3 * WINDOW, 3 * WINDOW, True)):
                mask, shape = (
                    prepare_mask(causal_window(keys, WINDOW, queries)),
                    (queries, keys, size, backward),
                )
                ratios.append(count(fattn, *shape, mask=mask) / count(fattn, *shape, window=(WINDOW - 1, 0)))
            worst = max(worst, *ratios)
            print(f"| {arch} | {size} | {ratios[0]:.3f} | {ratios[1]:.3f} |", flush=True)
    return {f"At most {MOST_OVER_OPTION} times the instructions of window=": worst <= MOST_OVER_OPTION}


if __name__ == "__main__":
    parts = {"memory": memory, "instructions": instructions}
    sys.exit(run_parts(argparse.ArgumentParser(description=__doc__), parts))
