"""The host time of a split decode, bare and through the adapters. It needs torch, transformers and g++.

Calls run on the tests' fake driver as an H100, with the launch itself stubbed. The tensors are on the CPU and
claim to be on GPU 0, so torch's own time to read and allocate them counts. The shape is Llama 3's. The peer
is PyTorch's own attention on the CPU over one key, which is little but dispatch and allocation. Each figure
is the least of the rounds, since other processes can only add to it.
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

HEADS, KV_HEADS, HEAD_SIZE, KEYS = 32, 8, 128, 4096
CALLS = 256
PEER, MOST_OVER_REPEATED = "PyTorch", 1.5


def stub_the_driver():
    """Replace the calls that every launch makes."""
    from cuda.bindings import driver as cuda

    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    context = cuda.cuCtxGetId(None)
    cuda.cuCtxGetId = lambda _: context
    success = context[:1]
    cuda.cuLaunchKernel = cuda.cuLaunchKernelEx = lambda *_: success


def claim_a_gpu(torch):
    """Each stand-in is a built-in that gives the wanted answer at the speed of the real one."""
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = torch.Tensor.is_cpu, torch.Tensor.is_cuda
    torch.Tensor.get_device = torch.Tensor.storage_offset
    torch._C._cuda_getCurrentRawStream = abs


def cases(first_length):
    """For each way of calling: the function, and the arguments of calls whose keys grow by one."""
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface

    import ptxwheel.torch
    from ptxwheel.transformers import NAME

    lengths = range(first_length, first_length + CALLS)
    q = torch.empty(1, 1, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
    k, v = (torch.empty(1, lengths[-1], KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16) for _ in range(2))
    visible = torch.empty(1, 1, 1, lengths[-1], dtype=torch.bool)

    def concatenated(cache, length):
        shape = 1, KV_HEADS, length, HEAD_SIZE
        return cache.view(-1)[: KV_HEADS * length * HEAD_SIZE].view(shape)

    sliced = [((q, k[:, :n], v[:, :n]), {"causal": True}) for n in lengths]
    masked = [((q, k[:, :n], v[:, :n]), {"mask": visible[..., :n]}) for n in lengths]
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
        "fattn": (fattn, sliced),
        "fattn with a mask": (fattn, masked),
        "ptxwheel.torch": (ptxwheel.torch.scaled_dot_product_attention, grown),
        "ptxwheel.transformers": (AttentionInterface()[NAME], layered),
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
    times = {}
    with torch.inference_mode():
        for number in range(rounds):
            for name, (function, calls) in cases(KEYS + number * CALLS).items():
                pair = microseconds(function, calls[:1] * CALLS), microseconds(function, calls)
                times.setdefault(name, []).append(pair)
    return {name: [min(column) for column in zip(*pairs, strict=True)] for name, pairs in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FakeDriver(Path(folder), devices=["9.0"]).environ())  # only a new process loads it
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            times = process.submit(measure, rounds).result()
    peer, _ = times.pop(PEER)
    print(f"In µs. PyTorch's own call takes {peer:.1f}.")
    print("| Call | Repeated | ÷ PyTorch | Beyond fattn | New length | ÷ repeated |\n" + "|---" * 6 + "|")
    for name, (repeated, new) in times.items():
        figures = repeated, repeated / peer, repeated - times["fattn"][0], new, new / repeated
        print("| {} | {:.1f} | {:.2f} | {:.1f} | {:.1f} | {:.2f} |".format(name, *figures))
    worst = max(new / repeated for repeated, new in times.values())
    return report(
        {f"A new length within {MOST_OVER_REPEATED} times a repeated call": worst <= MOST_OVER_REPEATED}
    )


if __name__ == "__main__":
    sys.exit(main())
