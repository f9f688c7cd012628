"""Calls that differ only in the lengths and strides of their arrays share their other checks."""

import numpy as np
import pytest

import ptxwheel
from ptxwheel.fattn.planning.summary import planned_length, planned_queries
from tests.support.attention_inputs import ints, qkv, same_bits
from tests.support.reference import check


@pytest.mark.parametrize("queries", [1, 70])
def test_one_call_after_another_with_new_lengths_and_strides(attention, queries):
    q, k, v = qkv(2, queries, 300)
    mask = np.random.default_rng(0).random((2, 1, 1, 300)) < 0.8
    for keys in (1, 2, 63, 300, 0, 65):
        sliced = k[:, :keys], v[:, :keys]
        copied = [each.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3) for each in sliced]
        unaligned = [np.pad(each, [(0, 0)] * 3 + [(0, 3)])[..., :-3] for each in sliced]
        for cache in (sliced, copied, unaligned):
            check(attention, q, *cache, causal=True)
        check(attention, q, *sliced, mask=mask[..., :keys])
        check(attention, q, *sliced, mask=mask[..., :keys], prepared=True)


def test_one_prompt_after_another_with_new_lengths_and_strides(attention):
    q, k, v = qkv(2, 135, 70, 4, 2)
    mask = np.random.default_rng(0).random((2, 1, 135, 70)) < 0.8
    for rows in (135, 129, 1, 0, 67):  # the first two share a plan
        sliced = q[:, :rows]
        unaligned = np.pad(sliced, [(0, 0)] * 3 + [(0, 3)])[..., :-3]
        for each in (sliced, sliced.transpose(0, 2, 1, 3).copy().transpose(0, 2, 1, 3), unaligned):
            check(attention, each, k, v, causal=True)
        check(attention, sliced, k, v, mask=mask[:, :, :rows])


@pytest.mark.parametrize("packed", [False, True])
def test_lengths_that_share_a_plan_may_differ_in_their_tiles(attention, packed):
    q, k, v = qkv(1, 544, 40, 8, 1)
    for rows in (513, 544, 520):
        options = {"cu_seqlens_q": ints(0, rows), "max_seqlen_q": rows} if packed else {}
        check(attention, q[0, :rows] if packed else q[:, :rows], k, v, **options)
    assert len(attention.plans) == 1


def test_out_may_have_new_lengths_and_strides(host):
    q, k, v = qkv(2, 70, 40)
    for rows, padding in ((70, 0), (69, 0), (69, 8), (69, 3)):
        room = np.zeros((2, 70, *q.shape[2:-1], q.shape[-1] + padding), q.dtype)
        out = room[:, :rows, :, : q.shape[-1]]
        host(q[:, :rows], k, v, out=out)
        np.testing.assert_allclose(out, host(q[:, :rows], k, v), atol=2e-3)
        out[:] = 0
        assert not room.any()
    with pytest.raises(ptxwheel.ArgumentError, match=r"out has shape .* length = 68"):
        host(q[:, :68], k, v, out=out)
    with pytest.raises(ptxwheel.ArgumentError, match="expanded view"):
        host(q[:, :69], k, v, out=np.lib.stride_tricks.as_strided(out, strides=(0, *out.strides[1:])))


def test_a_result_does_not_depend_on_earlier_calls(host):
    q, k, v = qkv(1, 1, 2000)
    first = host(q, k[:, :1999], v[:, :1999])
    host.override()  # forgets every plan
    for keys in (10, 1985, 2000):
        host(q, k[:, :keys], v[:, :keys])
    assert same_bits(host(q, k[:, :1999], v[:, :1999]), first)


def test_v_is_read_through_k_only_while_their_strides_agree(host):
    q, k, _ = qkv(1, 1, 80, 2, 2, 128)
    check(host, q, k, k[..., :64])
    check(host, q, k, k.reshape(-1)[: 80 * 128].reshape(1, 80, 2, 64))
    assert [plan.features.v_in_k for plan in host.plans] == [True, False]


Q, K, V = qkv(2, 3, 5, 4, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": Q[:, None]}, r"q has shape \[2, 1, 3, 4, 64\]"),
        ({"q": Q[:1]}, "kv_starts has shape"),
        ({"q": np.broadcast_to(Q[:, :1], (2, 2**30, 4, 64))}, "q's length .* the limit is"),
        ({"q": np.broadcast_to(Q[:, :1], (2, 2**27, 4, 64))}, "tokens times heads .* the limit is"),
        ({"mask": np.ones((2, 5), bool)}, "does not broadcast"),
        ({"max_seqlen_q": -1}, "max_seqlen_q must be 0 or more"),
        ({"k": K[:, :4]}, "v has shape .* length = 4"),
        ({"k": K[:1], "v": V[:1]}, "k has shape .*batch = 2"),
        ({"k": K[..., :32]}, "k has shape .* head size = 64"),
        ({"v": V[:, :, :1]}, "v has shape .* heads = 2"),
        ({"k": K[0]}, r"k has shape \[5, 2, 64\]"),
        ({"v": V[None]}, r"v has shape \[1, 2, 5, 2, 64\]"),
        ({"k": K[0, 0, 0]}, r"k has shape \[64\]"),
        ({name: np.broadcast_to(K[:, :1], (2, 2**30, 2, 64)) for name in "kv"}, "k's length .* the limit is"),
        ({"mask": np.ones(4, bool)}, "does not broadcast"),
        ({"mask": np.ones((3, 1, 1, 5), bool)}, "does not broadcast"),
        ({"max_seqlen_k": -1}, "max_seqlen_k must be 0 or more"),
    ],
)
def test_a_wrong_length_is_refused_after_a_right_one(host, change, message):
    given = {"q": Q, "k": K, "v": V, "mask": np.ones(5, bool), "kv_starts": ints(0, 1)}
    expected = host(**given)
    with pytest.raises(ptxwheel.ArgumentError, match=message):
        host(**given | change)
    assert same_bits(host(**given), expected)


def test_lengths_are_planned_in_few_small_steps():
    planned = {keys: planned_length(keys) for keys in range(2**17)}
    assert all(keys <= rounded <= max(keys + 31, keys * 17 / 16) for keys, rounded in planned.items())
    assert len(set(planned.values())) < 150


def test_few_queries_are_planned_exactly_and_many_in_small_steps():
    planned = {rows: planned_queries(rows) for rows in range(2**17)}
    assert all(planned[rows] == rows for rows in range(33))
    assert all(rows <= rounded <= rows * 17 / 16 for rows, rounded in planned.items())
    assert len(set(planned.values())) < 250
