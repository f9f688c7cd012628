"""What a call writes may lie between the rows of what it reads, but not on them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import ptxwheel
from ptxwheel.arrays import ArrayView
from ptxwheel.fattn.check.overlap import overlap, overlaps_itself
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.reference import assert_right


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


def test_a_prepared_mask_s_buffers_may_not_overlap(host):
    prepared = host.prepare_mask(np.ones((4, 100), bool))
    prepared.classes = prepared.values.view(np.uint8)[:8]
    with pytest.raises(ptxwheel.ArgumentError, match="values and classes are the same memory"):
        host.prepare_mask(np.ones((4, 100), bool), out=prepared)


@pytest.mark.parametrize("shift", [0, 1, -7])
def test_the_caches_may_not_overlap(host, shift):
    _, k, v = qkv(1, 1, 2)
    memory = np.zeros((1, 24, 2, 64), k.dtype)
    host.append(memory[:, 8:16], memory[:, 16:], k, v, ints(0))
    before = memory.copy()
    with pytest.raises(ptxwheel.ArgumentError, match="k_cache and v_cache are the same memory"):
        host.append(memory[:, 8:16], memory[:, 8 + shift : 16 + shift], k, v, ints(3))
    assert same_bits(memory, before)


def test_the_caches_may_interleave(host):
    _, k, v = qkv(2, 1, 3)
    both = np.zeros((2, 8, 2, 2, 64), k.dtype)
    for start in (0, 3):
        host.append(both[:, :, 0], both[:, :, 1], k, v, ints(start, start))
        assert same_bits(both[:, start : start + 3], np.stack([k, v], 2))


def test_paged_caches_may_take_their_pages_from_one_pool(host):
    _, k, v = qkv(1, 1, 32)
    pool, table = np.zeros((5, 16, 2, 64), k.dtype), ints([2, 0])
    host.append(pool[:-1], pool[1:], k, v, ints(0), block_table=table)
    assert same_bits(pool[[2, 0]].reshape(k.shape), k)
    assert same_bits(pool[[3, 1]].reshape(v.shape), v)
    half_a_page_on = pool.reshape(-1, 2, 64)[8:-8].reshape(pool[1:].shape)
    for v_cache in (pool[:-1], half_a_page_on):
        with pytest.raises(ptxwheel.ArgumentError, match="k_cache and v_cache are the same memory"):
            host.append(pool[:-1], v_cache, k, v, ints(0), block_table=table)


def test_v_s_cache_may_be_k_s_first_columns_if_both_writes_agree(host):
    k, cache = normal(1, 2, 1, 128), np.zeros((1, 8, 1, 128), np.float16)
    host.append(cache, cache[..., :64], k, k[..., :64], ints(0))
    assert same_bits(cache[:, :2], k)
    fp8, angles = np.zeros(cache.shape, np.uint8), normal(8, 8)
    host.append(fp8, fp8[..., :64], k, k[..., :64], ints(0), kv_format="fp8", k_scale=2.0, v_scale=2.0)
    for target, v, options in (
        (cache, k[..., 64:], {}),
        (cache, k[..., :64], {"rotary_cos": angles, "rotary_sin": angles}),
        (fp8, k[..., :64], {"kv_format": "fp8", "k_scale": 2.0, "v_scale": 1.0}),
    ):
        with pytest.raises(ptxwheel.ArgumentError, match="k_cache and v_cache are the same memory"):
            host.append(target, target[..., :64], k, v, ints(0), **options)


@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
@pytest.mark.parametrize("name", ["q", "kv_lengths", "kv_batch_index", "block_table", "rotary_sin"])
def test_a_cache_may_not_overlap_what_append_reads(host, cache, name):
    q, k, v = qkv(1, 1, 1)
    given = {each: np.zeros((1, 8, 2, 64), k.dtype) for each in ("k_cache", "v_cache")}
    given |= {"q": q, "kv_lengths": ints(0), "kv_batch_index": ints(0), "block_table": ints([0])}
    given |= {"rotary_cos": normal(8, 8), "rotary_sin": normal(8, 8)}
    own = given[name]
    given[name] = given[cache].reshape(-1).view(own.dtype)[-own.size :].reshape(own.shape)
    with pytest.raises(ptxwheel.ArgumentError, match=f"{cache} is the same memory as {name}"):
        host.append(k=k, v=v, **given)
