"""The paths that only the wgmma kernel has: packed heads under TMA, and its three ways to deal out work."""

import numpy as np
import pytest

from tests.support.attention_inputs import boundaries, ints, normal, packed, paged, qkv
from tests.support.reference import check


@pytest.mark.parametrize(
    ("group", "queries", "size", "packed_heads", "tma_output"),
    [
        (4, 20, 128, 4, True),
        (32, 12, 128, 32, True),
        (7, 30, 128, 7, False),
        (6, 20, 64, 6, False),
        (300, 1, 128, 100, False),
        (3, 21, 512, 3, False),
    ],
)
def test_grouped_heads_share_a_tile(hopper, splits, group, queries, size, packed_heads, tma_output):
    q, k, v = qkv(2, queries, 150, 2 * group, 2, size)
    check(hopper, q, k, v, causal=True, sinks=normal(2 * group), num_splits=splits)
    (plan,) = hopper.plans
    assert plan.tile.family == "wgmma" and plan.schedule.packed_heads == packed_heads
    assert plan.schedule.tma_output == (tma_output and splits == 1)


@pytest.mark.parametrize("group", [4, 5])
def test_decodes_and_a_prefill_in_one_packed_batch(hopper, group):
    queries, keys = [1, 150, 1, 0, 3], [260, 170, 33, 9, 128]
    q, k, v = qkv(5, 150, 260, 2 * group, 2, 128)
    *caches, table = paged(k, v, 32)
    mask = np.random.default_rng(0).random((2 * group, 1, 288)) < 0.8
    options = {"kv_lengths": ints(*keys), "cu_seqlens_q": boundaries(queries), "max_seqlen_q": 150}
    slopes = abs(normal(2 * group, dtype=np.float32)) / 8
    check(hopper, packed(q, queries), *caches, block_table=table, mask=mask, alibi_slopes=slopes, **options)
    assert hopper.plans[0].schedule.packed_heads == group


@pytest.mark.parametrize(("queries", "keys", "heads"), [(256, 256, 2), (500, 530, 1), (300, 300, 1)])
def test_causal_tiles_are_dealt_in_pairs(hopper, queries, keys, heads):
    batch = hopper.properties.multiprocessors
    check(hopper, *qkv(batch, queries, keys, heads, size=128), causal=True, num_splits=1)
    (plan,) = hopper.plans
    assert plan.schedule.pairs_tiles and not plan.counts_items


def test_uneven_tiles_come_from_a_counter(hopper):
    check(
        hopper, *qkv(hopper.properties.multiprocessors, 500, 500, 1, size=128), window=(100, 0), num_splits=1
    )
    assert hopper.plans[0].counts_items


def test_many_items_of_one_tile_or_none(hopper):
    """The scheduler is then as far ahead of the consumers as it can be."""
    lengths = np.random.default_rng(0).choice(ints(0, 0, 5, 128, 129), 40)
    check(hopper, *qkv(40, 64, 129, 1, size=128), kv_lengths=lengths, num_splits=1)
