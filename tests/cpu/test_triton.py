"""Another compiler's use of mma, cp.async, TMA, wgmma and tcgen05. Compiling needs no GPU and no torch."""

import ml_dtypes
import numpy as np
import pytest

pytest.importorskip("triton", reason="these kernels are Triton's")

import triton
from triton.backends.compiler import GPUTarget

from ptxwheel import KernelFault, cpu, load_ptx
from tests.support import triton_atomics, triton_kernels
from tests.support.attention_inputs import qkv
from tests.support.cpu_programs import aligned_copy
from tests.support.differential import run_beside_its_cut
from tests.support.mutations import faults_without
from tests.support.reference import assert_right

NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int32": "i32", "float8_e5m2": "fp8e5"}


def run(kernel, arch, grid, arguments, warps=4, **constants):
    """Returns the PTX, and a function that runs an edited form of it in the same way."""
    kinds = [
        f"*{NAMES[each.dtype.name]}" if hasattr(each, "dtype") else {int: "i32", float: "fp32"}[type(each)]
        for each in arguments
    ]
    signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
    aligned = [index for index, each in enumerate(arguments) if hasattr(each, "dtype") or each % 16 == 0]
    source = triton.compiler.ASTSource(
        kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned}
    )
    compiled = triton.compile(
        source, target=GPUTarget("cuda", arch, 32), options={"num_warps": warps, "num_stages": 3}
    )
    ptx, name = compiled.asm["ptx"], compiled.metadata.name
    function = load_ptx(ptx, device="cpu").function(name)
    scratch = aligned_copy(np.zeros(np.prod(grid) * compiled.metadata.global_scratch_size + 1, np.uint8))
    extra = [scratch, *[0] * (len(function.info.parameters) - len(arguments) - 1)]
    launch = {"grid": grid, "block": 32 * compiled.metadata.num_warps, "shared": compiled.metadata.shared}
    run_beside_its_cut(ptx, name, arguments, extra, **launch)
    return ptx, lambda edited: load_ptx(edited, device="cpu").function(name)(*arguments, *extra, **launch)


def multiplied(kernel, arch, dtype, **options):
    a, b = (np.random.default_rng(0).integers(-3, 4, shape) for shape in ((200, 320), (320, 128)))
    out = aligned_copy(np.zeros((200, 128), np.float32))
    arguments = aligned_copy(a.astype(dtype)), aligned_copy(b.astype(dtype)), out, 200, 128, 320
    ran = run(kernel, arch, (-(-200 // options["TILE"]), 128 // options["TILE"]), arguments, **options)
    assert np.array_equal(out, a @ b)
    return ran


@pytest.mark.parametrize(
    ("arch", "instructions"),
    [(80, ("ldmatrix", "mma.sync", "cp.async")), (90, ("wgmma",)), (100, ("tcgen05.mma",))],
)
@pytest.mark.parametrize(
    ("dtype", "depth"),
    [
        (np.float16, 64),
        (ml_dtypes.bfloat16, 32),
        (np.float16, 16),
        (np.float32, 32),
        (ml_dtypes.float8_e5m2, 64),
    ],
)
def test_matmul(arch, instructions, dtype, depth):
    ptx, _ = multiplied(triton_kernels.matmul, arch, dtype, TILE=64, DEPTH=depth)
    assert all(each in ptx for each in instructions)


@pytest.mark.parametrize(("tile", "depth", "warps"), [(64, 64, 4), (128, 32, 8), (64, 16, 4)])
@pytest.mark.parametrize("arch", [90, 100])
def test_matmul_by_tma(arch, tile, depth, warps):
    ptx, _ = multiplied(
        triton_kernels.matmul_by_descriptors, arch, np.float16, TILE=tile, DEPTH=depth, warps=warps
    )
    assert "cp.async.bulk.tensor.2d.global.shared" in ptx


def test_matmul_with_specialised_warps():
    ptx, _ = multiplied(triton_kernels.specialised_matmul, 100, np.float16, TILE=128, DEPTH=64)
    assert "setmaxnreg" in ptx and "tcgen05.mma" in ptx


def test_a_missing_wait_or_fence_is_found_on_blackwell():
    ptx, rerun = multiplied(triton_kernels.matmul_by_descriptors, 100, np.float16, TILE=64, DEPTH=64)
    for opcode, kind in {
        "tcgen05.wait::st": "async",
        "tcgen05.commit": "deadlock",
        "tcgen05.dealloc": "leak",
        "mbarrier.try_wait": "async",
    }.items():
        assert set(faults_without(opcode, ptx, rerun)) == {kind}, opcode
    # The others come before any load, and protect nothing.
    assert faults_without("fence.proxy.async", ptx, rerun)[-1] == "fence"
    assert faults_without("cp.async.bulk.wait_group", ptx, rerun)[-1] == "async"
    with cpu.strict(), pytest.raises(KernelFault, match="thread_sync"):
        rerun(ptx)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_attention(arch):
    q, k, v = map(aligned_copy, qkv(1, 128, 320, 1))
    out = aligned_copy(np.zeros_like(q))
    run(triton_kernels.attention, arch, (2,), (q, k, v, out, 320, 0.125), TILE=64)
    assert_right(out, None, q, k, v)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_reductions_scans_and_sorting(arch):
    x = aligned_copy(np.random.default_rng(0).standard_normal((3, 200), np.float32))
    out, total = aligned_copy(np.zeros((3, 2, 256), np.float32)), aligned_copy(np.zeros(1, np.int32))
    run(triton_kernels.statistics, arch, (3,), (x, out, total, 200), TILE=256)
    np.testing.assert_allclose(
        out[:, 0, :200], (np.exp(x) / np.exp(x).sum(1, keepdims=True)).cumsum(1), rtol=1e-5
    )
    assert np.array_equal(out[:, 1, 56:], np.sort(x))
    assert total == x.argmax(1).sum()


def zeros(shape, dtype=np.float32):
    return aligned_copy(np.zeros(shape, dtype))


def small_integers(shape, dtype):
    return aligned_copy(np.random.default_rng(0).integers(30, size=shape).astype(dtype))


@pytest.mark.parametrize("arch", [80, 90])
def test_locks(arch):
    x, partial = small_integers((12, 200), np.float32), zeros((3, 200))
    arguments = x, partial, zeros(6, np.int32), 200
    run(triton_atomics.column_sums_under_locks, arch, (12,), arguments, GROUPS=3, TILE=256)
    assert np.array_equal(partial, x.reshape(4, 3, 200).sum(0))


def test_the_last_program_reads_what_the_others_wrote():
    x, out = small_integers(1000, np.float32), zeros(1)
    run(triton_atomics.last_program_sums, 80, (8,), (x, zeros(8), zeros(1, np.int32), out, 1000), TILE=128)
    assert out == x.sum()


def test_atomics():
    a, b, out = small_integers((32, 100), np.float16), small_integers((100, 32), np.float16), zeros((32, 32))
    run(triton_atomics.split_k, 90, (4,), (a, b, out, 100), TILE=32)
    assert np.array_equal(out, a.astype(np.float32) @ b)

    x, counts, most = small_integers(1000, np.int32), zeros(32, np.int32), zeros(1, np.int32)
    run(triton_atomics.histogram_and_maximum, 80, (4,), (x, counts, most, 1000), TILE=256)
    assert np.array_equal(counts, np.bincount(x, minlength=32)) and most == x.max()
