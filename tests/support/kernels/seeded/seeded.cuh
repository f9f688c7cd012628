// Each kernel follows a line such as "// race; grid=2, block=64; y = 2 * x". It gives the kind of fault, the
// launch if that is not one block of 256 threads, and in NumPy how the right result starts.
// The names of a kernel's parameters choose its arguments: see tests/support/seeded.py.
// The report must name a line that ends with "// !".
#pragma once

#ifdef MENDED
#define WRONG(...)
#define RIGHT(...) __VA_ARGS__
#else
#define WRONG(...) __VA_ARGS__
#define RIGHT(...)
#endif

#define KERNEL extern "C" __global__ void
#define T int(threadIdx.x)
#define I int(blockIdx.x * blockDim.x + threadIdx.x)
#define LANE (T % 32)
#define WARP (T / 32)

constexpr unsigned kAll = 0xffffffff;
