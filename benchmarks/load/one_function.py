"""The first load of one kernel of a file with 142, against the same kernel in a file of its own."""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

from benchmarks.load.worker import first_load, median_processor_seconds
from benchmarks.measuring import build_in_place, verdict

KERNELS, ARCH = 142, "8.0"
MOST_RATIO = 1.5

# A row normalisation, instantiated for many row lengths as inference libraries do.
SOURCE = """
#include <cassert>
#include <cuda_fp16.h>

template <int Index> __global__ void normalise(const __half* x, const float* weights, __half* y, int rows) {
  constexpr int kEach = 32 + Index % 32;
  assert(rows > 0);
  float values[kEach], sum = Index * 1e-6f;
  x += blockIdx.x * kEach * 32 + threadIdx.x, y += blockIdx.x * kEach * 32 + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kEach; ++i) values[i] = __half2float(x[32 * i]), sum += values[i] * values[i];
#pragma unroll
  for (int lane = 16; lane; lane /= 2) sum += __shfl_xor_sync(~0u, sum, lane);
  float scale = rsqrtf(sum / (32 * kEach));
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    float value = values[i] * scale * weights[32 * i + threadIdx.x];
    y[32 * i] = __float2half(value / (1 + expf(-value)));
  }
}
"""


def write_module(path, indices):
    instances = (
        f"template __global__ void normalise<{i}>(const __half*, const float*, __half*, int);"
        for i in indices
    )
    path.write_text("\n".join([SOURCE, *instances]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats, index = parser.parse_args().repeats, KERNELS // 2
    with tempfile.TemporaryDirectory() as folder:
        (sources := Path(folder, "kernels", "norms")).mkdir(parents=True)
        write_module(sources / "all.cu", range(KERNELS))
        write_module(sources / "one.cu", [index])
        environment = build_in_place(folder, "norms", [ARCH])
        load = functools.partial(
            first_load, arch=ARCH, kernel="norms", package="norms", environment=environment
        )
        one_of = functools.partial(load, function=f"normalise<{index}>")
        among, alone = median_processor_seconds(repeats, lambda: one_of("all"), lambda: one_of("one"))
        whole = load("all").processor_seconds
    met = among <= MOST_RATIO * alone
    print(
        f"Processor time, medians of {repeats}: {among * 1e3:.0f} ms among {KERNELS} kernels, "
        f"{alone * 1e3:.0f} ms alone; ratio {among / alone:.2f}, at most {MOST_RATIO}: {verdict(met)}. "
        f"All {KERNELS} take {whole:.1f} s."
    )
    return not met


if __name__ == "__main__":
    sys.exit(main())
