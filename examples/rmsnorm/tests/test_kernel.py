"""The kernel against NumPy. These run its PTX on the CPU device, so they need no GPU."""

import ml_dtypes
import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, load_kernel


@pytest.fixture(params=["5.0", "8.0"])  # one architecture for each target in arch_matrix.toml
def rmsnorm(request):
    return load_kernel("rmsnorm", device="cpu", arch=request.param)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("columns", "add_one"), [(1, False), (40, True), (1000, False)])
def test_it_agrees_with_numpy(rmsnorm, dtype, columns, add_one):
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape).astype(dtype) for shape in [(2, 3, columns), columns])
    out = rmsnorm(x, weight, eps=0.01, add_one=add_one)

    exact = x.astype(np.float64)
    expected = (
        exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.01) * (weight.astype(np.float64) + add_one)
    )
    assert out.dtype == dtype
    np.testing.assert_allclose(
        out.astype(np.float64), expected, rtol=4 * float(ml_dtypes.finfo(dtype).eps), atol=1e-6
    )


def test_wrong_arguments_are_refused(rmsnorm):
    x = np.ones((4, 8), np.float32)
    with pytest.raises(ArgumentError, match="x must be contiguous"):
        rmsnorm(x[::2], x[0])
    with pytest.raises(ArgumentError, match="last axis"):
        rmsnorm(x, x[0, :4])
    with pytest.raises(ArgumentTypeError, match="share one of these types"):
        rmsnorm(x, x[0].astype(np.float16))
