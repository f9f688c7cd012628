"""The host time of attention, bare and through the adapters. It needs torch, transformers and g++.

Calls run on the tests' fake driver as an H100, with the launch itself stubbed. The tensors are on the CPU and
claim to be on GPU 0, so torch's own time to read and allocate them counts. The shape is Llama 3's. The peer
is PyTorch's own attention on the CPU over one key, which is little but dispatch and allocation. Each figure
is the least of the rounds, since other processes can only add to it. Every call has tensors of its own, as a
model's layers do, and a new length is one that the process has never seen.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measuring import report
from tests.support.fake_driver import FakeDriver

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
SHORTEST, LONGEST, CALLS = 4096, 12288, 64
# Like torch's allocator for a GPU, malloc is to keep large blocks and not ask the system for each.
CACHING_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
IDLE_CALLS = "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress", "cuMemsetD8Async"
PEER, BOTH, MOST_OVER_REPEATED = "PyTorch", "Prefill, new queries and keys", 1.5


def stub_the_driver():
    """Replace the calls that every launch makes."""
    from cuda.bindings import driver as cuda

    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    context = cuda.cuCtxGetId(None)
    cuda.cuCtxGetId = lambda _: context
    device = cuda.cuCtxGetDevice()
    cuda.cuCtxGetDevice = lambda: device
    success = context[:1]
    cuda.cuLaunchKernel = cuda.cuLaunchKernelEx = lambda *_: success


def claim_a_gpu(torch):
    """Each stand-in is a built-in that gives the wanted answer at the speed of the real one."""
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = torch.Tensor.is_cpu, torch.Tensor.is_cuda
    torch.Tensor.get_device = torch.Tensor.storage_offset
    torch._C._cuda_getCurrentRawStream = abs


def cases(lengths):
    """For each way of calling: the function, and the arguments of a call with each of the lengths."""
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface

    import ptxwheel.torch
    from ptxwheel.transformers import NAME

    q = torch.empty(1, 1, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    k, v = (torch.empty(1, LONGEST, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16) for _ in range(2))
    visible = torch.empty(1, 1, LONGEST, LONGEST, dtype=torch.bool)
    prompt = torch.empty(1, LONGEST, HEADS, HEAD_SIZE, dtype=torch.bfloat16)

    def concatenated(cache, length):
        shape = 1, KV_HEADS, length, HEAD_SIZE
        return cache.view(-1)[: KV_HEADS * length * HEAD_SIZE].view(shape)

    sliced = [((q, k[:, :n], v[:, :n]), {"causal": True}) for n in lengths]
    masked = [((q, k[:, :n], v[:, :n]), {"mask": visible[..., :1, :n]}) for n in lengths]
    chunks = [((prompt[:, :n], k, v), {"causal": True}) for n in lengths]
    masked_chunks = [((prompt[:, :n], k, v), {"mask": visible[..., :n, :]}) for n in lengths]
    prompts = [((prompt[:, :n], k[:, :n], v[:, :n]), {"causal": True}) for n in lengths]
    grown = [
        ((q.transpose(1, 2), concatenated(k, n), concatenated(v, n)), {"enable_gqa": True}) for n in lengths
    ]
    layer, mask_for = types.SimpleNamespace(is_causal=True), AttentionMaskInterface()[NAME]
    layered = [
        (
            (layer, *tensors, mask_for(batch_size=1, q_length=1, kv_length=n, q_offset=n - 1)),
            {"dropout": 0.0, "scaling": 0.1, "position_ids": torch.tensor([[n - 1]]), "use_cache": True},
        )
        for n, (tensors, _) in zip(lengths, grown, strict=True)
    ]
    fattn, tiny = ptxwheel.torch.kernel(0), torch.zeros(1, 1, 1, 8)
    return {
        PEER: (torch.nn.functional.scaled_dot_product_attention, [((tiny, tiny, tiny), {})] * CALLS),
        "Decode, new keys": (fattn, sliced),
        "Decode with a mask, new keys": (fattn, masked),
        "Prefill, new queries": (fattn, chunks),
        "Prefill with a mask, new queries": (fattn, masked_chunks),
        BOTH: (fattn, prompts),
        "Decode through ptxwheel.torch": (ptxwheel.torch.scaled_dot_product_attention, grown),
        "Decode through ptxwheel.transformers": (AttentionInterface()[NAME], layered),
    }


def microseconds(function, calls):
    function(*calls[0][0], **calls[0][1])
    started = time.thread_time()
    for arguments, options in calls:
        function(*arguments, **options)
    return (time.thread_time() - started) / len(calls) * 1e6


def measure(rounds):
    """For each way of calling, the least microseconds of a repeated call and of one with a new length."""
    import torch

    import ptxwheel.torch
    import ptxwheel.transformers

    torch.set_num_threads(1)
    ptxwheel.transformers.register()
    claim_a_gpu(torch)
    ptxwheel.torch.kernel(0).warm(dtype="bfloat16", head_size=HEAD_SIZE, mask=[None, "bool"])
    stub_the_driver()
    torch.ones(2**30, dtype=torch.uint8)  # or each output of a new size would cost malloc a page fault
    times = {}
    with torch.inference_mode():
        for number in range(rounds):
            first = SHORTEST + number * CALLS
            repeated, new = cases([first] * CALLS), cases(range(first, first + CALLS))
            for name in new:
                pair = microseconds(*repeated[name]), microseconds(*new[name])
                times.setdefault(name, []).append(pair)
            del repeated, new
    return {name: [min(column) for column in zip(*pairs, strict=True)] for name, pairs in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    most = (LONGEST - SHORTEST) // CALLS
    parser.add_argument("--rounds", type=int, default=most, choices=range(1, most + 1), metavar="N")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            FakeDriver(Path(folder), devices=["9.0"], idle=IDLE_CALLS).environ(), **CACHING_MALLOC
        )
        # Only a new process reads these.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = process.submit(measure, rounds).result()
    peer, _ = times.pop(PEER)
    print(f"In µs. PyTorch's own call takes {peer:.1f}.")
    print("| Call | Repeated | ÷ PyTorch | New length | ÷ repeated |\n" + "|---" * 5 + "|")
    for name, (repeated, new) in times.items():
        figures = repeated, repeated / peer, new, new / repeated
        print("| {} | {:.1f} | {:.2f} | {:.1f} | {:.2f} |".format(name, *figures))
    worst = max(new / repeated for name, (repeated, new) in times.items() if name != BOTH)
    return report(
        {
            f"A new length of queries or keys within {MOST_OVER_REPEATED} times a repeated call": worst
            <= MOST_OVER_REPEATED
        }
    )


if __name__ == "__main__":
    sys.exit(main())
