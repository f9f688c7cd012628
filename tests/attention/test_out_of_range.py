"""A length or index that only the GPU can read gives NaN if it is wrong, and harms nothing else.

The CPU device faults on any access outside the arrays.
"""

import numpy as np
import pytest

from tests.support.attention_inputs import boundaries, ints, normal, paged, qkv, same_bits
from tests.support.quantised_caches import quantised
from tests.support.reference import FLOAT16, assert_right, check

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def is_nan(*arrays):
    return all(each.size and np.isnan(each).all() for each in arrays)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("kv_lengths", 200, [201, HIGHEST, -1, LOWEST]),
        ("kv_starts", 7, [-1, LOWEST, -7, -200]),
        ("kv_batch_index", 4, [5, HIGHEST, -1, LOWEST]),
    ],
)
def test_only_the_wrong_sequences_are_nan(family, splits, name, right, wrong):
    tensors = qkv(5, 3, 200)
    options = {"causal": True, "sinks": np.float32([-1, 90]), "num_splits": splits}
    expected = check(family, *tensors, **options, **{name: ints(*[right] * 5)})
    out, lse = family(*tensors, return_lse=True, **options, **{name: ints(*wrong[:2], right, *wrong[2:])})
    assert same_bits(out[2], expected[0][2]) and same_bits(lse[2], expected[1][2])
    assert is_nan(np.delete(out, 2, 0), np.delete(lse, 2, 0))


def test_a_sequence_with_no_keys_needs_no_cache_row_or_page(family):
    q, k, v = qkv(2, 3, 32)
    *caches, table = paged(k, v, 16)
    table[1] = -1
    for out in (
        family(q, k, v, kv_lengths=ints(32, 0), kv_batch_index=ints(0, -1)),
        family(q, *caches, kv_lengths=ints(32, 0), block_table=table),
    ):
        assert_right(out, None, q, k, v, kv_lengths=ints(32, 0))


@pytest.mark.parametrize(("page_size", "keys"), [(16, 2496), (1, 700)])
def test_a_page_that_does_not_exist(family, splits, page_size, keys):
    q, k, v = qkv(4, 3, keys, 1)
    *caches, table = paged(k, v, page_size)
    table[0, 0], table[1, -1], table[2, 140] = len(caches[0]), -1, LOWEST
    out, lse = family(q, *caches, block_table=table, num_splits=splits, return_lse=True)
    assert is_nan(out[:3], lse[:3])
    assert_right(out[3:], lse[3:], q[3:], k[3:], v[3:])


def test_pages_that_a_window_has_left_may_be_freed(family):
    q, k, v = qkv(1, 3, 208)
    *caches, table = paged(k, v, 16)
    table[0, :11] = -1
    assert_right(family(q, *caches, block_table=table, window=(29, 0)), None, q, k, v, window=(29, 0))
    assert is_nan(family(q, *caches, block_table=table, window=(30, 0))[0, 0])


@pytest.mark.parametrize(("queries", "size"), [(1, 64), (1, 512), (40, 64)])
def test_a_quantised_cache(attention, splits, queries, size):
    q, k, v = qkv(3, queries, 160, 1, size=size)
    *caches, table = paged(k, v, 16)
    *caches, options = quantised(*caches, "fp8")
    options |= {"block_table": table, "num_splits": splits}
    expected = attention(q, *caches, **options)
    table[0, 9] = -1
    out = attention(q, *caches, kv_lengths=ints(160, 161, 160), **options)
    assert is_nan(out[:2]) and same_bits(out[2], expected[2])


MASK = {"mask": normal(4, 4), "max_seqlen_q": 4, "max_seqlen_k": 4}
# The boundaries of q and of k, and other options. Of the two sequences, one is wrong.
PACKED = {
    "longer than the mask": ((0, 6, 10), (0, 6, 10), MASK),
    "more queries than the mask": ((0, 6, 10), (2, 6, 10), MASK),
    "more keys than the mask": ((2, 6, 10), (0, 6, 10), MASK),
    "queries before the array": ((LOWEST, 6, 10), (0, 6, 10), {}),
    "keys before the array": ((0, 6, 10), (-1, 6, 10), {}),
    "a length past its own keys": ((0, 6, 10), (0, 6, 10), {"kv_lengths": ints(7, 4)}),
    "queries past the array": ((0, 4, 11), (0, 4, 10), {}),
    "keys past the array": ((0, 4, 10), (0, 4, HIGHEST), {}),
}


def packed_case(name):
    """The options, the rows of q and k in the wrong sequence, and those in the right one."""
    queries, keys, options = PACKED[name]
    options = {"cu_seqlens_q": ints(*queries), "cu_seqlens_k": ints(*keys), **options}
    if queries[1] == 4:
        return options, slice(4, 10), slice(4, 10), slice(4)
    return options, slice(max(queries[0], 0), 6), slice(max(keys[0], 0), 6), slice(6, 10)


@pytest.mark.parametrize("name", PACKED)
def test_a_wrong_packed_sequence(family, splits, name):
    q, k, v = (each[0] for each in qkv(1, 10, 10))
    options, wrong, _, right = packed_case(name)
    out = np.zeros_like(q)
    _, lse = family(q, k, v, out=out, return_lse=True, num_splits=splits, **options)
    assert is_nan(out[wrong], lse[:, wrong])
    own = [each[None, right] for each in (q, k, v)]
    assert_right(out[None, right], lse[None, :, right], *own, mask=options.get("mask"))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", PACKED)
@pytest.mark.ptx_only
def test_the_gradients_of_a_wrong_packed_sequence(sampled, name, deterministic):
    q, k, v = (each[0] for each in qkv(1, 10, 10))
    options, wrong_queries, wrong_keys, right = packed_case(name)

    def gradients(q, k, v, **options):
        results = sampled(q, k, v, return_lse=True, **options)
        return sampled.backward(q, q, k, v, *results, deterministic=deterministic, **options)

    dq, dk, dv = gradients(q, k, v, **options)
    assert is_nan(dq[wrong_queries], dk[wrong_keys], dv[wrong_keys])
    alone = gradients(*(each[None, right] for each in (q, k, v)), mask=options.get("mask"))
    for actual, expected in zip((dq, dk, dv), alone, strict=True):
        np.testing.assert_allclose(actual[right], expected[0], atol=2e-3)


@pytest.mark.ptx_only
def test_the_gradients_of_a_sequence_that_overflows_its_cache(attention):
    q, k, v = qkv(2, 20, 150)
    options = {"kv_lengths": ints(151, 150), "sinks": np.float32([0, 1])}
    results = attention(q, k, v, return_lse=True, **options)
    *gradients, d_sinks = attention.backward(q, q, k, v, *results, return_d_sinks=True, **options)
    assert is_nan(d_sinks) and all(is_nan(each[0]) and np.isfinite(each[1]).all() for each in gradients)


def test_a_long_sequence_is_nan_in_all_its_tiles(family, splits):
    q, k, v = (each[0] for each in qkv(1, 500, 300, 1))
    ends = {"cu_seqlens_q": ints(0, 500), "cu_seqlens_k": ints(0, 300)}
    mask = {"mask": family.prepare_mask(np.ones((4, 300), bool)), "max_seqlen_q": 4}
    assert is_nan(family(q, k, v, out=np.zeros_like(q), num_splits=splits, **mask, **ends))


OUT_OF_ORDER = [(0, 30, 20, 40), (0, 5, 0, 0), (40, 20, 10, 0), (30, LOWEST, HIGHEST, 7)]


@pytest.mark.parametrize("wrong", OUT_OF_ORDER, ids=str)
def test_boundaries_that_are_out_of_order(family, splits, wrong):
    q, k, v = (each[0] for each in qkv(1, 40, 200))
    memory, right = np.full((120, 2, 64), 77, q.dtype), ints(0, 10, 20, 40)
    options = {"out": memory[40:80], "return_lse": True, "num_splits": splits}
    assert is_nan(*family(q, k, v, cu_seqlens_q=ints(*wrong), cu_seqlens_k=5 * right, **options))
    out, _ = family(q, k, v, cu_seqlens_q=right, cu_seqlens_k=ints(*wrong), **options)
    for index in range(3):
        if wrong[index] > wrong[index + 1]:
            assert is_nan(out[right[index] : right[index + 1]])
    assert (memory[:40] == 77).all() and (memory[80:] == 77).all()


def one_token_each():
    """More sequences than each block checks for itself, and boundaries with a fault near their end."""
    ends = boundaries([1] * 1100)
    return *(each[0] for each in qkv(1, 1100, 1100, 1)), ends, np.where(np.arange(1101) == 1050, 0, ends)


def test_boundaries_that_are_out_of_order_in_a_large_batch(family):
    q, k, v, ends, wrong = one_token_each()
    if family.family in ("decode", "wgmma"):  # whose tiles cost least to emulate
        np.testing.assert_allclose(family(q, k, v, cu_seqlens_q=ends, cu_seqlens_k=ends), v, rtol=1e-3)
    for splits in (1, 2):
        options = {"out": np.zeros_like(q), "return_lse": True, "num_splits": splits}
        assert is_nan(*family(q, k, v, cu_seqlens_q=wrong, cu_seqlens_k=ends, **options))


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.slow
def test_the_gradients_of_a_large_batch_that_is_out_of_order(host, name):
    q, k, v, ends, wrong = one_token_each()
    options = {"cu_seqlens_q": ends, "cu_seqlens_k": ends, name: wrong}
    assert is_nan(*host.backward(q, q, k, v, q, np.zeros((1, 1100), np.float32), **options))


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("wrong", OUT_OF_ORDER, ids=str)
@pytest.mark.ptx_only
def test_the_gradients_under_boundaries_that_are_out_of_order(sampled, name, wrong):
    q, k, v = (each[0] for each in qkv(1, 40, 40))
    options = {"cu_seqlens_q": ints(0, 10, 20, 40), "cu_seqlens_k": ints(0, 10, 20, 40), name: ints(*wrong)}
    options |= {"sinks": np.float32([0, 1]), "return_d_sinks": True}
    for deterministic in (False, True):
        lse = np.zeros((2, 40), np.float32)
        assert is_nan(*sampled.backward(q, q, k, v, q, lse, deterministic=deterministic, **options))


def test_merging_keeps_nan(host):
    q, k, v = qkv(2, 3, 20)
    parts = [host(q, k, v, kv_lengths=lengths, return_lse=True) for lengths in (ints(21, 9), ints(0, 9))]
    out, lse = host.merge(*zip(*parts, strict=True))
    assert is_nan(out[0], lse[0]) and np.isfinite(out[1]).all()


def test_a_cache_that_overflows_gives_nan_from_then_on_and_keeps_its_tokens(family):
    counting = np.broadcast_to(np.arange(10, dtype=FLOAT16)[:, None, None], (2, 10, 1, 64))
    q, k_cache, v_cache = np.zeros((2, 4, 1, 64), FLOAT16), *np.zeros((2, 2, 8, 1, 64), FLOAT16)
    v_cache[0, :6], v_cache[1, :3] = counting[0, :6], counting[1, :3]
    before, new_v = v_cache[0].copy(), np.stack([counting[0, 6:], counting[1, 3:7]])
    _, lengths = family.append(k_cache, v_cache, q, new_v, ints(6, 3))
    out = family(q, k_cache, v_cache, kv_lengths=lengths, causal=True)
    assert is_nan(out[0]) and out[1, :, 0, 0].tolist() == [1.5, 2, 2.5, 3]
    _, lengths = family.append(k_cache, v_cache, q[:, :1], counting[:, 7:8], lengths)
    assert lengths.tolist() == [-1, 8] and same_bits(v_cache[0], before)


@pytest.mark.parametrize("kv_format", [None, "q8_0"])
def test_tokens_with_no_place_are_not_written(sampled, kv_format):
    _, k, v = qkv(6, 1, 3)
    memory = np.zeros((2, 8, 10, 2, 68), np.uint8) if kv_format else np.zeros((2, 8, 10, 2, 64), FLOAT16)
    for options in (
        {"kv_lengths": ints(6, 8, HIGHEST, -1, -3, LOWEST)},
        {"kv_lengths": ints(*[0] * 6), "kv_batch_index": ints(6, -1, 7, -6, HIGHEST, LOWEST)},
        {"kv_lengths": ints(*[0] * 6), "block_table": ints(6, -1, 7, -6, HIGHEST, LOWEST)[:, None]},
    ):
        _, lengths = sampled.append(*memory[:, 1:7, 1:9], k, v, kv_format=kv_format, **options)
        assert (lengths == -1).all() and not memory.any()


def test_an_append_fails_if_its_last_page_does_not_exist(host):
    _, k, v = qkv(2, 1, 3)
    caches = np.zeros((2, 3, 4, 2, 64), FLOAT16)
    _, lengths = host.append(*caches, k, v, ints(2, 1), block_table=ints([0, 3], [1, 3]))
    assert lengths.tolist() == [-1, 4] and same_bits(caches[0, 1, 1:], k[1])


def test_a_query_past_the_rotary_tables_is_nan(sampled):
    q, k, v = qkv(2, 3, 1)
    tables = {"rotary_cos": np.ones((8, 32), np.float32), "rotary_sin": np.zeros((8, 32), np.float32)}
    rotated, lengths = sampled.append(*np.zeros((2, 2, 8, 2, 64), FLOAT16), k, v, ints(6, -1), q=q, **tables)
    assert lengths.tolist() == [7, -1] and np.array_equal(rotated[0, :2], q[0, :2])
    assert is_nan(rotated[0, 2], rotated[1])
