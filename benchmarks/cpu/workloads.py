"""What the CPU device is timed on. It uses only public names, so that an earlier version can run it too.

As a program, it sets up one workload and checks its result. Then for each line of input it runs that again,
and prints the processor time, the process's peak of memory, and the size of the arrays.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np

from ptxwheel import load_kernel, load_ptx

HEAD_SIZE = 128
BLOCK = 256


def numpy_attention(q, k, v):
    """Of one head, in fp32."""
    weights = np.exp(q @ k.T * HEAD_SIZE**-0.5)
    return weights @ v / weights.sum(1, keepdims=True)


def one_head(length):
    return np.random.default_rng(0).standard_normal((3, length, HEAD_SIZE)).astype(np.float16)


def attention(arch, heads, length):
    fattn, one = load_kernel("fattn", device="cpu", arch=arch), one_head(int(length))
    arrays = one[:, None, :, None].repeat(int(heads), 3)
    out = fattn(*arrays, num_splits=1)
    np.testing.assert_allclose(out[0, :, -1], numpy_attention(*one.astype(np.float32)), atol=2e-3)
    return lambda: fattn(*arrays, out=out, num_splits=1), arrays.nbytes + out.nbytes


def _stencil(x):
    y = np.ones_like(x)
    y[1:-1, 1:-1] = x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1]
    return y


# The side of the square arrays, how many are inputs, the grid, and the result where the output held ones.
PLAIN = {
    "saxpy": (1024, 1, 64, lambda x: 2 * x + 1),
    "stencil": (768, 1, 768**2 // BLOCK, _stencil),
    "rms_norm": (1024, 1, 1024, lambda x: x / np.sqrt((x * x).mean(1, keepdims=True))),
    "naive_product": (192, 2, 192**2 // BLOCK, np.matmul),
    "tiled_product": (192, 2, 192**2 // BLOCK, np.matmul),
}


def plain(name, ptx_file):
    side, count, grid, expected = PLAIN[name]
    kernel = load_ptx(Path(ptx_file).read_text(), device="cpu").function(name)
    inputs = np.random.default_rng(0).standard_normal((count, side, side), np.float32)
    out = np.empty_like(inputs[0])

    def run():
        out.fill(1)
        kernel(*inputs, out, out.size if name == "saxpy" else side, grid=grid, block=BLOCK)

    run()
    np.testing.assert_allclose(out, expected(*inputs), atol=1e-3)
    return run, inputs.nbytes + out.nbytes


if __name__ == "__main__":
    work, array_bytes = {"attention": attention, "plain": plain}[sys.argv[1]](*sys.argv[2:])
    for _ in sys.stdin:
        started = time.process_time()
        work()
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(time.process_time() - started, peak, array_bytes, flush=True)
