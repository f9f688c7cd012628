"""`ptxwheel.flash_attn_interface` against the meaning that FlashAttention-3 documents."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel import UnsupportedError
from ptxwheel import flash_attn_interface as fa3
from tests.adapters.reference import assert_close, attend, int32, random, rotate


def test_options_and_packed_heads(device):
    qkv = random(2, 7, 4 + 2 + 2, 32)
    q, k, v = qkv.split([4, 2, 2], dim=2)
    options = {"window_size": (3, 1), "softcap": 2.0}
    expected = attend(q, k, v, 0.3, True, **options)
    out, lse = fa3.flash_attn_func(q, k, v, 0.3, True, **options, pack_gqa=True, return_attn_probs=True)
    assert_close(out, expected[0])
    assert_close(lse, expected[1])
    assert torch.equal(fa3.flash_attn_qkvpacked_func(qkv, 0.3, True, **options, num_heads_q=4), out)
    stacked = torch.stack([k, k, v], dim=2)
    assert_close(fa3.flash_attn_qkvpacked_func(stacked), attend(k, k, v)[0])


def test_qv_adds_its_product_with_the_values(device):
    q, qv, k, v = random(1, 3, 2, 16), random(1, 3, 2, 40), random(1, 9, 1, 16), random(1, 9, 1, 40)
    scores = sum(torch.einsum("bqhd,bkgd->bhqk", a.double(), b.double()) for a, b in ((q, k), (qv, v)))
    expected = torch.einsum("bhqk,bkgd->bqhd", (scores / 56**0.5).softmax(-1), v.double())
    assert_close(fa3.flash_attn_func(q, k, v, qv=qv), expected)


def test_variable_lengths(device):
    q, (k, v) = random(5, 2, 32), random(2, 12, 2, 32)
    out = fa3.flash_attn_varlen_func(q, k, v, int32([0, 2, 5]), int32([0, 5, 12]), 3, 7, None, int32([3, 7]))
    assert_close(out, torch.cat([attend(q[:2], k[:3], v[:3])[0], attend(q[2:], k[5:], v[5:])[0]]))


def test_a_paged_cache_with_new_keys_and_with_packed_queries(device):
    (q, k, v), (k_pages, v_pages) = random(3, 1, 2, 2, 32), random(2, 3, 4, 2, 32)
    angles, table, positions = torch.rand(8, 8), int32([[2, 0]]), torch.arange(5, 7)
    cos, sin = angles.cos().half(), angles.sin().half()
    keys = torch.cat([k_pages[2], k_pages[0, :1], rotate(k[0], cos, sin, positions, True)])
    values = torch.cat([v_pages[2], v_pages[0, :1], v[0]])
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, k_pages, v_pages, k, v, None, cos, sin, 5, page_table=table, causal=True,
        scheduler_metadata=fa3.get_scheduler_metadata(1, 2, 8, 2, 2, 32, int32([5])), return_softmax_lse=True,
    )  # fmt: skip
    expected = attend(rotate(q[0], cos, sin, positions, True), keys, values, causal=True)
    assert_close(out[0], expected[0])
    assert lse.shape == (1, 2, 2)
    packed = {
        "cache_seqlens": int32([7]),
        "page_table": table,
        "cu_seqlens_q": int32([0, 2]),
        "max_seqlen_q": 2,
    }
    assert_close(fa3.flash_attn_with_kvcache(q[0], k_pages, v_pages, **packed), attend(q[0], keys, values)[0])


def test_combining_parts_of_which_one_is_empty(device):
    q, (k, v) = random(1, 3, 2, 32), random(2, 1, 8, 2, 32)
    parts = [fa3._flash_attn_forward(q, k[:, a:b], v[:, a:b])[:2] for a, b in ((0, 5), (5, 5), (5, 8))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    outs[1] = torch.nan
    out, lse = fa3.flash_attn_combine(outs.float(), lses.mT, out_dtype=torch.float16)
    assert_close(out, attend(q, k, v)[0])
    assert_close(lse.mT, attend(q, k, v)[1])


@pytest.mark.parametrize("name", ["k_descale", "attention_chunk", "cu_seqlens_k_new", "rotary_seqlens"])
def test_what_cannot_be_honoured_is_refused_before_the_cache_changes(device, name):
    q, cache = random(1, 2, 2, 32), torch.zeros(1, 8, 2, 32, dtype=torch.float16)
    with pytest.raises(UnsupportedError, match=name):
        fa3.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=0, **{name: int32([4])})
    assert not cache.any()
