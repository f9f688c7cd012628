"""Calls that differ only in the lengths and strides of k, v and the mask share their other checks."""

import numpy as np
import pytest

import ptxwheel
from ptxwheel.fattn.planning.summary import planned_length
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
