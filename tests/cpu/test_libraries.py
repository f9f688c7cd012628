"""Kernels over CUB, wmma, cooperative groups and libcu++ give right results and no fault."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import ArgumentError, KernelFault
from tests.support.cpu_programs import aligned_copy, cuda_module

GIVEN = aligned_copy(np.random.default_rng(0).integers(256, size=512, dtype=np.int32))


@pytest.fixture(params=["80", "90"])
def module(request):
    return cuda_module("libraries.cu", request.param)


@pytest.mark.slow
def test_cub(module):
    out = np.zeros((6, 512), np.int32)
    module.function("over_cub")(GIVEN, out, grid=1, block=128)
    assert np.array_equal(
        out[:4], [np.sort(GIVEN), np.sort(GIVEN)[::-1], GIVEN.cumsum(), GIVEN.cumsum() - GIVEN]
    )
    assert np.array_equal(out[4, :256], np.bincount(GIVEN, minlength=256))
    assert out[5, :2].tolist() == [GIVEN.sum(), GIVEN[::4][:77].sum()]


@pytest.mark.parametrize(
    ("name", "m", "n", "k", "stored", "sums"),
    [
        ("f16", 16, 16, 16, np.float16, np.float32), ("f16_sums", 32, 8, 16, np.float16, np.float16),
        ("bf16", 8, 32, 16, ml_dtypes.bfloat16, np.float32), ("tf32", 16, 16, 8, np.float32, np.float32),
        ("s8", 16, 16, 16, np.int8, np.int32), ("f64", 8, 8, 4, np.float64, np.float64),
    ],
)  # fmt: skip
def test_wmma(module, name, m, n, k, stored, sums):
    a, b, c = (
        np.random.default_rng(seed).integers(-4, 5, shape)
        for seed, shape in enumerate([(m, 2 * k), (n, 2 * k), (m, n)])
    )
    out = aligned_copy(c.astype(sums))
    module.function(f"wmma_{name}")(
        aligned_copy(a.astype(stored)), aligned_copy(b.astype(stored)), out, grid=1, block=32
    )
    assert np.array_equal(out, 2 * a @ b.T + c)


def test_groups_within_a_block(module):
    out, values = np.zeros((5, 128), np.int32), GIVEN[:128][::-1]
    module.function("over_groups")(GIVEN, out, grid=1, block=128)
    warps = values.reshape(4, 32)
    expected = [
        values.reshape(-1, 8).sum(1).repeat(8),
        warps.cumsum(1).ravel(),
        values.reshape(2, 64).max(1).repeat(64),
        (warps[:, :, None] % 3 == warps[:, None] % 3).sum(2).ravel(),
        (warps * (warps % 2)).sum(1).repeat(32) * (values % 2),
    ]
    assert np.array_equal(out, expected)


def test_a_cooperative_grid(module):
    values, kernel = np.arange(20 * 64, dtype=np.int32), module.function("over_the_grid")
    kernel(values, grid=20, block=64, cooperative=True)
    assert np.array_equal(values, np.roll(np.arange(20 * 64), -150))
    with pytest.raises(KernelFault, match="trapped"):
        kernel(values, grid=20, block=64)
    with pytest.raises(ArgumentError, match="must fit on the GPU at once"):
        kernel(values, grid=10_000, block=64, cooperative=True)


def test_asynchronous_copies(module):
    out = np.zeros(128, np.int32)
    module.function("over_a_pipeline")(GIVEN, out, 4, grid=1, block=128)
    assert np.array_equal(out, GIVEN.reshape(4, 128).sum(0)[::-1])
    module.function("over_a_barrier")(GIVEN, out, grid=1, block=128)
    assert np.array_equal(out, GIVEN[:128][::-1])


def test_a_cluster():
    out = np.zeros((2, 4, 128), np.int32)
    cuda_module("libraries.cu", "90").function("over_a_cluster")(out, grid=8, block=128)
    assert np.array_equal(out, np.roll(np.arange(1024).reshape(out.shape), -1, 1))
