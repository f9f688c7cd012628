"""Times attention calls with the driver's launch stubbed. `host_time.py` runs it, for either commit.

The tensors are on the CPU and claim to be on GPU 0, so torch's own time to read and allocate them counts.
Each line on standard input asks for one round, which is answered with a line of JSON.
"""

import json
import sys
import time

import torch
from cuda.bindings import driver as cuda

import ptxwheel.torch

HEADS, KV_HEADS, HEAD_SIZE, KEYS = 32, 8, 128, 4096
CALLS = 256


def stub_the_driver():
    """Replace the calls that every launch makes."""
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    context = cuda.cuCtxGetId(None)
    cuda.cuCtxGetId = lambda _: context
    success = context[:1]
    cuda.cuLaunchKernel = cuda.cuLaunchKernelEx = lambda *_: success


def claim_a_gpu():
    """Each stand-in is a built-in that gives the wanted answer at the speed of the real one."""
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = torch.Tensor.is_cpu, torch.Tensor.is_cuda
    torch.Tensor.get_device = torch.Tensor.storage_offset
    torch._C._cuda_getCurrentRawStream = abs


def cases(fattn, sdpa, first_length):
    """For each case: the function, its options, and the arguments of each call."""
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
    for name, function, calls in (("bare", fattn, sliced), ("masked", fattn, masked), ("sdpa", sdpa, grown)):
        yield f"{name}, repeated", function, calls[:1] * CALLS
        yield f"{name}, new length", function, calls


def microseconds(function, calls):
    function(*calls[0][0], **calls[0][1])
    started = time.thread_time()
    for arguments, options in calls:
        function(*arguments, **options)
    return (time.thread_time() - started) / len(calls) * 1e6


def main():
    claim_a_gpu()
    fattn = ptxwheel.torch.kernel(0)
    fattn.warm(dtype="bfloat16", head_size=HEAD_SIZE, mask=[None, "bool"])
    stub_the_driver()
    with torch.inference_mode():
        for number, _ in enumerate(sys.stdin):
            each_case = cases(fattn, ptxwheel.torch.scaled_dot_product_attention, KEYS + number * CALLS)
            print(json.dumps({name: microseconds(*case) for name, *case in each_case}), flush=True)


if __name__ == "__main__":
    main()
