"""A project with all that could differ between systems. Run as a program, this builds it into a folder."""

import itertools
import os
import sys
import tempfile
from pathlib import Path

from tests.support.projects import PYPROJECT, Sample

_LOADS = "__ldg", "__ldca", "__ldcg", "__ldcs", "__ldcv", "__ldlu"
_SHUFFLES = "__shfl", "__shfl_up", "__shfl_down", "__shfl_xor"
_SPACES = "global", "shared", "local", "constant"
# Every built-in function with a `long` or a `size_t`. `p` points to `long`, and `u` to `unsigned long`.
_ON_EVERY_TARGET = [
    *(f"*p = {name}({a}[1], {b}[2])" for name, a, b in itertools.product(("min", "max"), "pu", "pu")),
    *(f"*{a} = {name}({a} + 1)" for name in _LOADS for a in "pu"),
    *(f"{name}({a}, {a}[1])" for name in ("__stcg", "__stcs", "__stwb", "__stwt") for a in "pu"),
    *(f"*{a} = {name}_sync(~0u, {a}[1], 3)" for name in _SHUFFLES for a in "pu"),
    *(
        f"*({t}{n}*)p = make_{t}{n}({', '.join(['p[9]'] * n)})"
        for t in ("long", "ulong")
        for n in (1, 2, 3, 4)
    ),
    *(f"*(void**)p = __cvta_{space}_to_generic(u[1])" for space in _SPACES),
    *(f"*p = {name}(*{x})" for name in ("lrint", "lround") for x in "fd"),
    *(f"*p = {call}" for call in ("abs(p[1])", "labs(p[1])", "lrintf(*f)", "lroundf(*f)", "clock()")),
    *(f"*{a} = *({half}*)f" for half in ("__half", "__nv_bfloat16") for a in "pu"),
    *("*f = scalbln(*f, *p)", "*f = scalblnf(*f, *p)", "*d = scalbln(*d, *p)"),
    *("*(void**)p = new int[*u]", "*(void**)p = new int", "*p = (__int128)p[1] * p[2] >> 64"),
    "*p = sizeof(long) + sizeof(int64_t) + sizeof(size_t) + sizeof(INT64_C(1))",
]
_BEFORE_VOLTA = [f"*{a} = {name}({a}[1], 3)" for name in _SHUFFLES for a in "pu"]
_FROM_VOLTA = [
    *(f"*p = __match_any_sync(~0u, {a}[1]) + __match_all_sync(~0u, {a}[2], (int*)f)" for a in "pu"),
    "*(void**)p = __cvta_grid_constant_to_generic(u[1])",
]


def _kernels(prefix, statements):
    parameters = "long* p, unsigned long* u, float* f, double* d"
    return "".join(
        f"__global__ void {prefix}{i}({parameters}) {{ {s}; }}\n" for i, s in enumerate(statements)
    )


FILES = {
    "pyproject.toml": PYPROJECT.replace(
        'readme = { text = "Some kernels.", content-type = "text/markdown" }',
        'readme = "README.md"\nauthors = [{ name = "Jörg 李雷" }]\nlicense-files = ["licenses/*"]\n'
        'scripts = { tool = "mypkg:main" }',
    ),
    "README.md": "Größe\n\nSecond paragraph.\n",
    "licenses/a.txt": "One.\n",
    "licenses/B.txt": b"Two.\r\n",
    "arch_matrix.toml": 'targets = ["6.1", "8.0", "9.0a", "vulkan1.2"]',
    "src/mypkg/inner/__init__.py": "",
    "kernels/longs/longs.cu": (
        "#include <cstdint>\n#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
        f"{_kernels('any', _ON_EVERY_TARGET)}#if __CUDA_ARCH__ < 700\n{_kernels('old', _BEFORE_VOLTA)}"
        f"#else\n{_kernels('recent', _FROM_VOLTA)}#endif\n"
    ),
    "kernels/longs/kernel.toml": 'options = "-w"',
    "kernels/paths/kernel.toml": """
        include = ["../../common"]
        [[module]]
        name = "linked"
        source = ["größe.cu", "helper.cu"]
        [[module]]
        name = "lines"
        source = "lines.cu"
        options = "-lineinfo"
        [[module]]
        source = "größe.slang"
        options = "-O2"
    """,
    "kernels/paths/größe.cu": """
        #include <ptx/缓存.h>
        namespace { __device__ int calls; }
        __device__ int helper(int);
        extern "C" __global__ void k(int64_t* p, size_t n) { *p = helper(checked(n)) + calls++; }
    """,
    "kernels/paths/größe.slang": """
        import "shaders/缓存";
        [SpecializationConstant] const int N = 4;
        groupshared float tile[N * 32];
        [shader("compute")] [numthreads(32, 1, 1)]
        void k(uniform float* x, uint i : SV_GroupIndex) { tile[i] = twice(x[i]); x[i] = tile[i ^ 1]; }
    """,
    "common/shaders/缓存.slang": b"public float twice(float x) {\r\n  return 2 * exp(x);\r\n}\r\n",
    "kernels/paths/helper.cu": b"__device__ int helper(int x) {\r\n  return 2 * x;\r\n}\r\n",
    "kernels/paths/lines.cu": """
        #define CCCL_ENABLE_ASSERTIONS
        #include <cuda/std/span>
        #include <ptx/plain.h>
        __global__ void k(cuda::std::span<int> a, int i) { a[i] = plain(i); }
    """,
    "common/ptx/plain.h": "#include <cassert>\n__device__ inline int plain(int x) { assert(x); return x; }",
    "common/ptx/缓存.h": """
        #include <cassert>
        #include <cstdint>
        __device__ inline int checked(int x) { assert(x); return x; }
    """,
}


def build(root, out):
    sample = Sample(root).write(FILES)
    return [sample.hook(hook, out=out) for hook in ("build_wheel", "build_sdist")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PTXWHEEL_BUILD_CACHE"] = f"{scratch}/cache"
        build(Path(scratch, "project"), Path(sys.argv[1]).absolute())
