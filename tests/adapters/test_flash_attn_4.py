"""`ptxwheel.flash_attn.cute` against the meaning that flash-attn-4 documents."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel import UnsupportedError
from ptxwheel.flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from tests.support.torch_reference import assert_close, assert_same_gradients, attend, int32, learned, random


def test_sinks_have_gradients_and_none_is_no_limit(device):
    q, k, v, sinks = inputs = learned(2, 5, 4, 32), learned(2, 9, 2, 32), learned(2, 9, 2, 32), learned(4)
    found = flash_attn_func(q, k, v, window_size=(3, None), learnable_sink=sinks, softcap=2.0)
    expected = attend(q, k, v, window_size=(3, -1), sinks=sinks, softcap=2.0)
    assert_close(found[0], expected[0])
    assert_same_gradients(found, expected, inputs)


def test_the_log_sum_exp_is_none_unless_it_is_needed(device):
    q, k, v = random(3, 1, 5, 2, 32)
    assert flash_attn_func(q, k, v)[1] is None
    assert_close(flash_attn_func(q, k, v, return_lse=True)[1], attend(q, k, v)[1])


def test_packed_queries_over_pages(device):
    q, (k, v), table = random(3, 2, 32), random(2, 3, 4, 2, 32), int32([[2, 0], [1, 9]])
    out, _ = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q=int32([0, 2, 3]), seqused_k=int32([6, 3]), page_table=table, causal=True
    )
    first = attend(q[:2], *[torch.cat([x[2], x[0, :2]]) for x in (k, v)], causal=True)[0]
    assert_close(out, torch.cat([first, attend(q[2:], k[1, :3], v[1, :3])[0]]))


def test_a_padded_batch_in_which_only_the_sinks_learn(device):
    (q, k, v), sinks = random(3, 1, 6, 2, 32), learned(2, dtype=torch.float32)
    out, _ = flash_attn_varlen_func(
        q, k, v, seqused_q=int32([2]), seqused_k=int32([4]), causal=True, learnable_sink=sinks
    )
    expected = attend(q[:, :2], k[:, :4], v[:, :4], causal=True, sinks=sinks)[0]
    assert_close(out[:, :2], expected)
    assert not out[:, 2:].any()
    found, wanted = [torch.autograd.grad(each.sum(), sinks)[0] for each in (out, expected)]
    torch.testing.assert_close(found, wanted, atol=2e-2, rtol=0)


def test_a_latent_cache_has_its_heads_last_in_the_log_sum_exp(device):
    qv, v = random(1, 3, 2, 64), random(1, 9, 1, 64)
    out, lse = flash_attn_func(None, None, v, qv=qv, return_lse=True)
    assert_close(out, attend(qv, v, v)[0])
    assert_close(lse, attend(qv, v, v)[1].mT)


@pytest.mark.parametrize(
    "name", ["score_mod", "mask_mod", "block_sparse_tensors", "block_sparse_tensors_bwd", "gather_kv_indices"]
)
def test_functions_in_the_dsl_are_refused_by_name(name):
    with pytest.raises(UnsupportedError, match=f"ptxwheel takes no {name}: .*ptxwheel.torch"):
        flash_attn_func(*random(3, 1, 2, 2, 32), **{name: print})
