"""What a call writes may lie between the rows of what it reads, but not on them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ptxwheel
from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.overlap import overlap, overlaps_itself
from tests.attention.inputs import normal, qkv
from tests.attention.reference import assert_right


def random_view(random, memory):
    array = memory.view(random.choice(["uint8", "float16", "float32"]))
    shape = random.integers(1, 5, random.integers(1, 5))
    strides = random.integers(-12, 13, len(shape)) * array.itemsize
    return as_strided(array[len(array) // 2 + random.integers(-12, 12) :], shape, strides)


def described(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return ArrayView(array.ctypes.data, array.shape, strides, array.dtype.name, 0, None)


def test_overlap_agrees_with_numpy():
    random, memory = np.random.default_rng(0), np.zeros(4096, np.uint8)
    pairs = [(random_view(random, memory), random_view(random, memory)) for _ in range(3000)]
    expected = [np.shares_memory(*pair) for pair in pairs]
    assert [overlap(*map(described, pair)) for pair in pairs] == expected
    assert 500 < sum(expected) < 2500
    for array, _ in pairs:
        addresses = np.indices(array.shape).reshape(array.ndim, -1).T @ array.strides
        assert overlaps_itself(array.shape, array.strides) == (len(set(addresses)) < array.size)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("shift", [-3, -1, 1, 3])
def test_out_may_not_overlap_a_tensor_in_part(host, name, shift):
    tensors = dict(zip("qkv", qkv(1, 4, 4), strict=True))
    memory = normal(1, 16, 2, 64)
    tensors[name] = memory[:, 4:8]
    host(**tensors, out=memory[:, 8:12])  # so that the refusal cannot rest on a first call's checks
    with pytest.raises(ptxwheel.ArgumentError, match=f"out is the same memory as {name}"):
        host(**tensors, out=memory[:, 4 + shift : 8 + shift])


def test_out_may_not_overlap_any_other_input(host):
    q, k, v = qkv(1, 4, 4)
    out = np.zeros_like(q)
    flat = out.reshape(-1)
    for name, array in {
        "mask": flat[-4:],
        "sinks": flat[9:11],
        "kv_lengths": flat.view(np.int32)[:1],
    }.items():
        with pytest.raises(ptxwheel.ArgumentError, match=f"out is the same memory as {name}"):
            host(q, k, v, out=out, **{name: array})


def test_out_may_not_overlap_itself(host):
    q, k, v = qkv(1, 4, 4)
    windows = as_strided(np.zeros_like(q), q.shape, (0, 128, 128, 2))
    with pytest.raises(ptxwheel.ArgumentError, match="several elements share an address"):
        host(q, k, v, out=windows)


def test_out_may_be_a_slice_of_the_projection_that_holds_the_inputs(host):
    q, k, v, out = np.moveaxis(normal(2, 50, 4, 2, 64), 2, 0)
    assert_right(host(q, k, v, out=out), None, q, k, v)


def test_a_mask_is_not_prepared_over_itself(host):
    prepared = host.prepare_mask(np.ones((4, 100), bool))
    with pytest.raises(ptxwheel.ArgumentError, match="out is the same memory as mask"):
        host.prepare_mask(prepared.values[:400].reshape(4, 100), out=prepared)
