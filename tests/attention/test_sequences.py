"""Lengths on the device, left padding, packed batches and pages."""

import numpy as np
import pytest

from tests.support.attention_inputs import boundaries, ints, packed, paged, qkv, same_bits
from tests.support.reference import assert_right, check


def test_no_keys(family, splits):
    out, lse = check(family, *qkv(2, 3, 0), num_splits=splits)
    assert not out.any() and np.isneginf(lse).all()


def test_one_sequence_with_no_keys(family, splits):
    out, lse = check(family, *qkv(2, 3, 300), kv_lengths=ints(0, 5), num_splits=splits)
    assert not out[0].any() and np.isneginf(lse[0]).all() and out[1].all()


@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_nothing_to_attend_gives_an_empty_result(attention, batch, queries):
    out, lse = attention(*qkv(batch, queries, 5), return_lse=True)
    assert out.shape == (batch, queries, 2, 64) and lse.shape == (batch, 2, queries)


@pytest.mark.parametrize("num_splits", [1, 2, 7, 64])
def test_splits_of_very_unequal_sequences(family, num_splits):
    q, k, v = qkv(2, 1, 1025, 6, 2)
    memory = np.full((4, 3, 8, 96), 77, q.dtype)
    out = memory[1:3, 1:2, 1:7, 16:80]
    returned, lse = family(q, k, v, kv_lengths=ints(1, 1025), num_splits=num_splits, out=out, return_lse=True)
    assert returned is out
    assert_right(out, lse, q, k, v, kv_lengths=ints(1, 1025))
    out[...] = 77
    assert (memory == 77).all()


@pytest.mark.parametrize("size", [64, 256, 512])
def test_whatever_lies_outside_a_sequence_is_ignored(family, splits, size):
    q, k, v = qkv(3, 5, 300, 2, 1, size)
    starts, lengths = ints(0, 37, 200), ints(131, 290, 201)
    outside = (np.arange(300) < starts[:, None]) | (np.arange(300) >= lengths[:, None])
    options = {"kv_starts": starts, "kv_lengths": lengths, "causal": True, "num_splits": splits}
    k[outside] = v[outside] = 0
    clean, _ = check(family, q, k, v, **options)
    k[outside], v[outside] = np.inf, np.nan
    assert same_bits(family(q, k, v, **options), clean)


@pytest.mark.parametrize("page_size", [1, 7, 16, 20, 48, 256])
def test_pages(family, splits, page_size):
    q, k, v = qkv(3, 5, 300, 4, 2)
    options = {"kv_lengths": ints(300, 17, 128), "causal": True, "num_splits": splits}
    *caches, table = paged(k, v, page_size)
    clean, _ = check(family, q, *caches, block_table=table, **options)
    unused = np.arange(table.shape[1]) * page_size >= options["kv_lengths"][:, None]
    table[unused] = np.resize([-1, 2**31 - 1, 0, -(2**31)], unused.sum())
    assert same_bits(family(q, *caches, block_table=table, **options), clean)


@pytest.mark.parametrize("size", [128, 256, 512])
def test_pages_under_a_window_and_a_mask(family, size):
    q, k, v = qkv(2, 66, 250, 2, 1, size)
    *caches, table = paged(k, v, 16)
    mask = np.random.default_rng(0).random((2, 1, 66, 250)) < 0.7
    options = {"kv_lengths": ints(250, 99), "max_seqlen_k": 250, "window": (90, 3), "mask": mask}
    check(family, q, *caches, block_table=table, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(family, splits, causal):
    queries, keys = [1, 0, 200, 64, 3, 17], [300, 5, 200, 70, 0, 9]
    q, k, v = qkv(6, 200, 300, 2, 1)
    tensors = packed(q, queries), packed(k, keys), packed(v, keys)
    options = {"cu_seqlens_q": boundaries(queries), "cu_seqlens_k": boundaries(keys)}
    _, lse = check(family, *tensors, causal=causal, num_splits=splits, **options)
    assert lse.shape == (2, sum(queries))


def test_a_sequence_is_not_spoilt_by_its_packed_neighbours(family):
    q, k, v = (each[0] for each in qkv(1, 90, 90))
    options = {"cu_seqlens_q": ints(0, 30, 60, 90), "cu_seqlens_k": ints(0, 30, 60, 90)}
    clean, _ = check(family, q, k, v, **options)
    for tensor in (q, k, v):
        tensor[:30] = tensor[60:] = np.nan
    assert same_bits(family(q, k, v, **options)[30:60], clean[30:60])


def test_rows_past_the_last_packed_sequence_are_left_alone(family, splits):
    q, k, v = (each[0] for each in qkv(1, 100, 400))
    options = {"cu_seqlens_q": ints(0, 20, 60), "cu_seqlens_k": ints(0, 300, 400)}
    out = family(q, k, v, out=np.full_like(q, 77), num_splits=splits, **options)
    assert_right(out[:60], None, q[:60], k, v, **options)
    assert (out[60:] == 77).all()


@pytest.mark.parametrize("bounds", [(0, 3), (30, 70, 90), (50, 50), (7,)], ids=str)
def test_rows_outside_every_packed_sequence_are_zero_in_a_new_output(family, splits, bounds):
    q, k, v = (each[0] for each in qkv(1, bounds[-1] + 1, 300))
    options = {"cu_seqlens_k": 3 * ints(*bounds), "num_splits": splits}
    out, lse = family(q, k, v, cu_seqlens_q=ints(*bounds), return_lse=True, **options)
    used = slice(bounds[0], bounds[-1])
    if len(bounds) > 1:
        assert_right(
            out[used], lse[:, used], q[used], k, v, cu_seqlens_q=ints(*bounds) - bounds[0], **options
        )
    out[used], lse[:, used] = 0, -np.inf
    assert not out.any() and np.isneginf(lse).all()


@pytest.mark.parametrize("lengths_by", ["kv_lengths", "cu_seqlens_k"])
def test_packed_queries_over_pages(family, splits, lengths_by):
    queries, keys = [1, 100, 4], [260, 130, 33]
    q, k, v = qkv(3, 100, 260, 4, 2)
    *caches, table = paged(k, v, 32)
    options = {lengths_by: ints(*keys) if lengths_by == "kv_lengths" else boundaries(keys), "causal": True}
    options |= {"block_table": table, "cu_seqlens_q": boundaries(queries), "num_splits": splits}
    check(family, packed(q, queries), *caches, **options)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_mask_indexes_positions_within_each_packed_sequence(family, prepared):
    queries, keys = [70, 5], [20, 140]
    q, k, v = qkv(2, 70, 140)
    mask = np.random.default_rng(0).random((2, 1, 70, 140)) < 0.5
    options = {"cu_seqlens_q": boundaries(queries), "cu_seqlens_k": boundaries(keys)}
    options |= {"max_seqlen_q": 70, "max_seqlen_k": 140, "mask": mask, "prepared": prepared}
    check(family, packed(q, queries), packed(k, keys), packed(v, keys), **options)


def test_too_small_a_max_seqlen_changes_no_result(family):
    q, k, v = (each[0] for each in qkv(1, 200, 300))
    options = {"cu_seqlens_q": ints(0, 199, 200), "cu_seqlens_k": ints(0, 290, 300)}
    check(family, q, k, v, max_seqlen_q=1, max_seqlen_k=1, **options)


def test_sequences_pick_their_rows_of_a_cache(family):
    q, k, v = qkv(4, 2, 100)
    options = {"kv_batch_index": ints(3, 0, 3), "kv_lengths": ints(100, 40, 7)}
    check(family, q[:3], k, v, **options)
    *caches, table = paged(k, v, 16)
    check(family, q[:3], *caches, block_table=table, **options)


def test_a_sequence_that_is_all_left_padding_has_no_keys(family, splits):
    options = {"kv_lengths": ints(200, 40, 90), "kv_starts": ints(2**31 - 1, 41, 3), "num_splits": splits}
    out, _ = check(family, *qkv(3, 3, 200), causal=True, **options)
    assert not out[:2].any()


def test_kv_lengths_decide_in_a_paged_cache(family):
    q, k, v = qkv(2, 3, 40)
    *caches, table = paged(k, v, 16)
    out = family(q, *caches, block_table=table, kv_lengths=ints(40, 5), cu_seqlens_k=ints(0, 0, 0))
    assert_right(out, None, q, k, v, kv_lengths=ints(40, 5))
