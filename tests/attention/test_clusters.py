"""From 9.0 on, a decode merges its splits within clusters of blocks."""

import numpy as np
import pytest

from ptxwheel.fattn.planning.plan import Splits
from tests.support.attention_inputs import boundaries, ints, normal, packed, paged, qkv, same_bits
from tests.support.machines import load_attention, on_machine
from tests.support.on_cpu import cpu_attention
from tests.support.quantised_caches import check_quantised, quantised
from tests.support.reference import BFLOAT16, FLOAT16, check


@pytest.fixture(
    params=[on_machine("cpu", "9.0a")] + [on_machine("gpu", each) for each in ("9.0a", "10.0", "12.0")]
)
def attention(request, monkeypatch):
    return load_attention(monkeypatch, *request.param)


@pytest.fixture(params=[Splits(3, 3), Splits(4, 2)], ids=["one launch", "two launches"])
def clustered(request, attention):
    """Every call of the test must be split in this way."""
    attention.override(family="decode", splits=request.param.blocks, cluster=request.param.cluster)
    yield attention
    assert {plan.splits for plan in attention.plans} == {request.param}


@pytest.mark.parametrize(("splits", "cluster"), [(2, 2), (5, 5), (7, 7), (8, 8), (12, 4), (16, 8)])
def test_every_size_of_cluster(attention, counts, splits, cluster):
    attention.override(splits=splits, cluster=cluster)
    tensors = qkv(1, 1, 1100, 7, 1)
    out, lse = check(attention, *tensors)
    (plan,) = attention.plans
    assert plan.splits == (splits, cluster)
    assert (plan.merge_grid is None) == (plan.partial_floats == 0) == (splits == cluster)
    again = attention(*tensors, return_lse=True)
    assert same_bits(out, again[0]) and same_bits(lse, again[1])
    assert not counts.bank_conflicts, counts.bank_conflicts_by_line


@pytest.mark.parametrize(
    ("queries", "size", "v_size", "dtype"),
    [(15, 40, 40, BFLOAT16), (16, 128, 128, FLOAT16), (5, 192, 128, BFLOAT16), (16, 256, 256, FLOAT16),
     (9, 512, 512, BFLOAT16), (8, 576, 512, FLOAT16)],
)  # fmt: skip
def test_the_largest_tile_of_every_head_size_with_the_least_shared_memory(
    attention, queries, size, v_size, dtype
):
    attention.override(family="decode", slots=2, splits=2, cluster=2)
    check(attention, *qkv(1, queries, 100, 4, 1, size, v_size, dtype), causal=True)
    assert attention.plans[0].splits == (2, 2)


@pytest.mark.parametrize(
    ("kv_format", "size", "v_size", "heads", "dtype", "cluster"),
    [
        ("q8_0", 64, 64, 16, FLOAT16, 2),
        ("fp8", 96, 96, 3, BFLOAT16, 3),
        ("q4_0", 256, 256, 9, BFLOAT16, 4),
        ("q4_0", 576, 512, 16, BFLOAT16, 2),
        ("q8_0", 576, 512, 21, FLOAT16, 3),
        ("fp8", 320, 320, 5, FLOAT16, 7),
        (("q8_0", None), 544, 64, 16, BFLOAT16, 8),
    ],
)
def test_quantised_caches(attention, kv_format, size, v_size, heads, dtype, cluster):
    attention.override(splits=cluster, cluster=cluster, slots=2)
    q, k, v = qkv(1, 1, 300, heads, 1, size, v_size, dtype)
    k, v, options = quantised(k, v, kv_format)
    check_quantised(attention, q, k, v, **options)
    assert attention.plans[0].splits == (cluster, cluster)


def test_blocks_share_a_strided_q(clustered):
    q, k, v = qkv(1, 2, 130, 6, 1, 576, 512)
    k, v, options = quantised(k, v, "q8_0")
    check_quantised(clustered, np.repeat(q, 2, -1)[..., ::2], k, v, causal=True, **options)


def test_blocks_and_sequences_without_keys(clustered):
    options = {"kv_lengths": ints(300, 0, 1, 70), "kv_starts": ints(190, 0, 0, 70), "sinks": normal(4)}
    check(clustered, *qkv(4, 2, 300, 4, 2), causal=True, **options)


def test_packed_queries_with_padding_over_pages(clustered):
    q, k, v = qkv(3, 5, 300, 4, 2)
    k, v, table = paged(k, v, 16)
    q = packed(q, [5, 0, 2])
    options = {"cu_seqlens_q": boundaries([5, 0, 2]), "block_table": table, "kv_lengths": ints(300, 9, 131)}
    out, _ = check(clustered, q, k, v, window=(200, 0), **options)
    padded, lse = clustered(np.concatenate([q, q]), k, v, window=(200, 0), return_lse=True, **options)
    assert same_bits(padded[:7], out) and not padded[7:].any() and np.isneginf(lse[:, 7:]).all()


def test_a_mask_that_leaves_only_the_last_block_any_keys(clustered):
    check(clustered, *qkv(1, 3, 300), mask=np.arange(300) >= 290 + 5 * np.arange(3)[:, None])


def test_a_strided_output(clustered):
    tensors, whole = qkv(2, 3, 300), np.full((2, 3, 2, 129), 7, FLOAT16)
    clustered(*tensors, out=whole[..., 1::2])
    assert same_bits(whole[..., 1::2], clustered(*tensors)) and (whole[..., ::2] == 7).all()


def test_a_missing_page_that_one_block_meets_spoils_only_its_sequence(clustered):
    q, k, v = qkv(2, 1, 300)
    k, v, table = paged(k, v, 16)
    options = {"block_table": table, "kv_lengths": ints(300, 300), "return_lse": True}
    right, _ = clustered(q, k, v, **options)
    table[1, -1] = len(k)
    out, lse = clustered(q, k, v, **options)
    assert same_bits(out[0], right[0]) and np.isnan(out[1]).all() and np.isnan(lse[1]).all()


def test_boundaries_out_of_order_end_every_block_of_a_cluster(clustered):
    q, k, v = qkv(2, 3, 300)
    assert np.isnan(clustered(packed(q, [3, 3]), k, v, cu_seqlens_q=ints(0, 5, 4))).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_any_size(clustered, sign):
    q, k, v = (np.full((1, length, 1, 64), 3 * 2.0**58, BFLOAT16) for length in (1, 200, 200))
    v[0] = (np.arange(200) >= 128)[:, None, None]
    assert (clustered(q if sign > 0 else -q, k, v) == BFLOAT16.type(0.36)).all()


def test_splits_that_cancel_each_other(clustered):
    """Partial results of 16 or even 24 bits would lose what remains."""
    q, k, v = qkv(1, 1, 1024, 1)
    v = (v + np.where(np.arange(1024) < 512, 1000, -1000)[:, None, None]).astype(FLOAT16)
    check(clustered, np.zeros_like(q), k, v)


def test_a_given_number_of_splits_has_the_same_bits_in_any_batch(monkeypatch):
    fattn, (q, k, v) = cpu_attention(monkeypatch, "9.0a"), qkv(20, 1, 512, 2, 1)
    assert same_bits(fattn(q, k, v, num_splits=8)[:1], fattn(q[:1], k[:1], v[:1], num_splits=8))
    assert {plan.splits for plan in fattn.plans} == {(8, 2)}


@pytest.mark.parametrize(("target", "arch"), [("8.9", "8.9"), ("8.0", "9.0")])
def test_older_ptx_merges_in_a_second_launch_on_any_gpu(monkeypatch, counts, target, arch):
    fattn = cpu_attention(monkeypatch, target, arch)
    fattn.override(splits=4, cluster=4)
    check(fattn, *qkv(1, 1, 300))
    assert fattn.plans[0].splits == (4, 1) and counts.launches == 2


def test_a_part_of_a_gpu_that_refuses_the_clusters(monkeypatch):
    attention, tensors = cpu_attention(monkeypatch, "9.0a", multiprocessors=132), qkv(1, 1, 512, 32, 8)
    check(attention, *tensors)
    assert all(plan.splits.cluster > 2 for plan in attention.plans)
    monkeypatch.setattr("ptxwheel.cpu.modules._MAX_CLUSTER", 2)
    check(attention, *tensors)
    assert [plan.splits.cluster for plan in attention.plans] == [1]
