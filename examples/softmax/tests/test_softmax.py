"""The shader against NumPy. With no GPU, name a software driver's device: PTXWHEEL_DEVICE=vulkan:0."""

import os

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, load_kernel


@pytest.fixture
def softmax():
    return load_kernel("softmax", device=os.environ.get("PTXWHEEL_DEVICE", "vulkan"))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2e-3)])
@pytest.mark.parametrize("shape", [(1,), (2, 3, 40), (5, 1000), (0, 8)])
def test_it_agrees_with_numpy(softmax, shape, dtype, tolerance, log):
    x = (100 + np.random.default_rng(0).standard_normal(shape)).astype(dtype)
    weights = np.exp(x.astype(np.float64))
    expected = weights / weights.sum(-1, keepdims=True)
    y = softmax(x, log=log)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, np.log(expected) if log else expected, rtol=tolerance, atol=1e-6)


def test_more_rows_than_workgroups(softmax, monkeypatch):
    monkeypatch.setattr("softmax._MOST_WORKGROUPS", 3)
    np.testing.assert_allclose(softmax(np.ones((10, 4), np.float32)), 0.25, rtol=1e-6)


def test_wrong_arguments_are_refused(softmax):
    with pytest.raises(ArgumentTypeError, match="one of these types"):
        softmax(np.ones(4))
    with pytest.raises(ArgumentError, match="last axis"):
        softmax(np.ones((4, 0), np.float32))
