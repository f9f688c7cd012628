"""`ptxwheel.flash_attn_interface` against the meaning that FlashAttention-3 documents."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel import UnsupportedError
from ptxwheel import flash_attn_interface as fa3
from tests.support.torch_reference import (
    assert_close,
    assert_same_gradients,
    attend,
    int32,
    learned,
    random,
    rotate,
)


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


@pytest.mark.parametrize("name", ["q_descale", "k_descale"])
def test_what_cannot_be_honoured_is_refused_before_the_cache_changes(device, name):
    q, cache = random(1, 2, 2, 32), torch.zeros(1, 8, 2, 32, dtype=torch.float16)
    with pytest.raises(UnsupportedError, match=name):
        fa3.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=0, **{name: int32([4])})
    assert not cache.any()


def test_gradients_of_packed_heads_qv_and_variable_lengths(device):
    qkv, qv = learned(1, 7, 4 + 2 + 2, 32), learned(1, 7, 4, 32)
    out = fa3.flash_attn_qkvpacked_func(qkv, causal=True, num_heads_q=4, deterministic=True)
    assert_same_gradients(out, attend(*qkv.split([4, 2, 2], dim=2), causal=True)[0], (qkv,))

    q, k, v = learned(7, 4, 32), learned(9, 2, 32), learned(9, 2, 32)
    out = fa3.flash_attn_varlen_func(q, k, v, int32([0, 7]), int32([0, 9]), 7, 9, None, int32([6]), qv=qv[0])
    expected, _ = attend(torch.cat([q, qv[0]], -1), torch.cat([k, v], -1)[:6], v[:6])
    assert_same_gradients(out, expected, (q, k, v, qv))


def test_the_private_backward_pass(device):
    tensors, d_out = [learned(1, 5, 2, 32) for _ in range(3)], random(1, 5, 2, 32)
    out, lse, *_ = fa3._flash_attn_forward(*tensors, causal=True, softcap=2.0)
    dq, dk, dv = found = torch.empty(3, 1, 5, 2, 32, dtype=torch.float16)
    fa3._flash_attn_backward(d_out, *tensors, out, lse, dq=dq, dk=dk, dv=dv, is_causal=True, softcap=2.0)
    expected = torch.autograd.grad(attend(*tensors, causal=True, softcap=2.0)[0], tensors, d_out.double())
    assert_close(found, torch.stack(expected))


def test_combining_has_gradients(device):
    outs, lses = learned(3, 1, 4, 2, 8, dtype=torch.float32), learned(3, 1, 4, 2, dtype=torch.float32)
    expected = (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)
    assert_same_gradients(fa3.flash_attn_combine(outs, lses), expected, (outs, lses))


def test_an_fp8_cache_under_a_16_bit_query(device):
    (q, k, v), caches = random(3, 2, 1, 2, 32), (8 * torch.randn(2, 2, 9, 2, 32)).to(torch.float8_e4m3fn)
    scales = 0.05 + torch.rand(2, 2, 2) / 10  # for K and V, each [batch, kv heads]
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=8, k_descale=scales[0], v_descale=scales[1]
    )
    values = caches.float() * scales[:, :, None, :, None]
    torch.testing.assert_close(values[:, :, 8:], torch.stack([k, v]).float(), atol=1e-3, rtol=2**-4)
    assert_close(out, attend(q, *values)[0])
    out = fa3.flash_attn_func(q / 8, *caches, v_descale=scales[1])
    assert_close(out, attend(q / 8, caches[0], values[1])[0])
    with pytest.raises(UnsupportedError, match="no qv with an fp8 cache"):
        fa3.flash_attn_func(q, *caches, qv=q)


def chunked(q, k, v, chunk, causal=False):
    """One sequence. Each query is given only the keys of its own chunk, and is left out if it has none."""
    rows = []
    for row, position in enumerate(range(len(k) - len(q), len(k))):
        first = max(position // chunk * chunk, 0)
        keys = slice(first, max(position + 1 if causal else (position // chunk + 1) * chunk, 0))
        rows.append(attend(q[row : row + 1], k[keys], v[keys]))
    return torch.cat([out for out, _ in rows]), torch.cat([lse for _, lse in rows], -1)


@pytest.mark.parametrize(
    ("queries", "keys", "chunk"), [(7, 12, 5), (9, 4, 3), (1, 11, 4), (3, 3, 1), (4, 6, 99)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_chunks_with_and_without_gradients(device, queries, keys, chunk, causal):
    tensors = learned(2, queries, 4, 32), learned(2, keys, 2, 32), learned(2, keys, 2, 32)
    parts = [chunked(*each, chunk, causal) for each in zip(*tensors, strict=True)]
    expected = [torch.stack(each) for each in zip(*parts, strict=True)]
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            found = fa3.flash_attn_func(
                *tensors, causal=causal, attention_chunk=chunk, return_attn_probs=True
            )
        assert_close(found[0], expected[0])
        assert_close(found[1], expected[1])
    assert_same_gradients(found, expected, tensors)


def test_chunks_of_a_paged_cache_count_from_the_end_of_its_padding(device):
    q, (k, v), table = random(1, 3, 2, 32), random(2, 4, 4, 2, 32), int32([[3, 0, 2]])
    out = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=11, cache_leftpad=int32([2]), page_table=table, attention_chunk=4, causal=True
    )
    assert_close(out[0], chunked(q[0], *[x[table[0]].flatten(0, 1)[2:11] for x in (k, v)], 4, True)[0])


def test_unused_queries_give_zeros_and_shift_the_diagonal(device):
    q, k, v = tensors = learned(9, 2, 32), learned(12, 2, 32), learned(12, 2, 32)
    given = int32([0, 4, 9]), int32([0, 5, 12]), 5, 7, int32([2, 5]), int32([4, 7])
    out = fa3.flash_attn_varlen_func(q, k, v, *given, causal=True)
    parts = attend(q[:2], k[:4], v[:4], causal=True)[0], attend(q[4:], k[5:], v[5:], causal=True)[0]
    expected = torch.cat([parts[0], torch.zeros(2, 2, 32), parts[1]])
    assert_close(out, expected)
    assert_same_gradients(out, expected, tensors)


def test_the_private_functions_take_unused_queries_in_a_batch(device):
    tensors, d_out, used = [learned(1, 5, 2, 32) for _ in range(3)], random(1, 5, 2, 32), int32([3])
    out, lse, *_ = fa3._flash_attn_forward(*tensors, seqused_q=used, causal=True)
    dq, dk, dv = found = torch.empty(3, 1, 5, 2, 32, dtype=torch.float16)
    fa3._flash_attn_backward(d_out, *tensors, out, lse, sequed_q=used, dq=dq, dk=dk, dv=dv, is_causal=True)
    expected = attend(tensors[0][:, :3], *tensors[1:], causal=True)[0]
    assert_close(found, torch.stack(torch.autograd.grad(expected, tensors, d_out[:, :3].double())))


@pytest.mark.parametrize(
    "wrong",
    [{"seqused_q": [5, 2]}, {"seqused_q": [-1, 2]}, {"seqused_k": [-1, 3]}, {"max_seqlen_q": 2}],
    ids=str,
)
def test_a_wrong_length_spoils_only_its_own_sequence(device, wrong):
    q, k, v = learned(3, 6, 2, 32)
    options = {"max_seqlen_q": 4, "max_seqlen_k": 4, "attention_chunk": 1}
    options |= {name: int32(value) if isinstance(value, list) else value for name, value in wrong.items()}
    out = fa3.flash_attn_varlen_func(q, k, v, int32([0, 4, 6]), int32([0, 3, 6]), **options)
    assert out[:4].isnan().all()
    assert_close(out[4:], chunked(q[4:], k[3:], v[3:], 1)[0])


@pytest.mark.parametrize("from_lengths", [False, True])
def test_ragged_appends_with_rotation(device, from_lengths):
    (q, k, v), caches, starts = random(3, 5, 2, 32), random(2, 3, 8, 2, 32), int32([0, 3, 3, 4])
    angles, lengths, rows, before = torch.rand(12, 8), int32([2, 5, 7]), int32([2, 0, 1]), caches.clone()
    tables, first = (angles.cos().half(), angles.sin().half()), lengths if from_lengths else int32([9, 0, 1])
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, *tables, lengths, rows, cu_seqlens_q=starts, cu_seqlens_k_new=starts,
        max_seqlen_q=3, rotary_seqlens=None if from_lengths else first, causal=True,
    )  # fmt: skip
    for sequence, new in ((0, slice(0, 3)), (2, slice(3, 4))):
        count, cache = new.stop - new.start, before[:, rows[sequence]]
        positions, end = first[sequence] + torch.arange(count), lengths[sequence] + count
        cache[:, end - count : end] = torch.stack([rotate(k[new], *tables, positions, True), v[new]])
        expected = attend(rotate(q[new], *tables, positions, True), *cache[:, :end], causal=True)
        assert_close(out[new], expected[0])
    assert_close(caches, before)  # so the last token, which is in no sequence, was not written


def test_a_ragged_append_that_overflows_writes_nothing_of_that_sequence(device):
    (q, k, v), caches, starts = random(3, 4, 2, 32), random(2, 2, 8, 2, 32), int32([0, 3, 4])
    before = caches.clone()
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=int32([6, 0]), cu_seqlens_q=starts, cu_seqlens_k_new=starts
    )
    assert out[:3].isnan().all()
    assert torch.equal(caches[:, 0], before[:, 0])
    assert_close(out[3], v[3])


def test_arguments_that_sglang_passes(device):
    q, (k, v), sinks = random(2, 4, 32), random(2, 2, 6, 2, 32), random(4)
    out = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=int32([6, 6]), cu_seqlens_q=int32([0, 1, 2]), max_seqlen_q=1,
        cu_seqlens_k_new=int32([0, 6, 12]), rotary_seqlens=int32([6, 6]), attention_chunk=None, sinks=sinks,
    )  # fmt: skip
    assert_close(out, attend(q[:, None], k, v, sinks=sinks)[0][:, 0])


def test_fp8_queries_and_new_keys(device):
    fp8 = torch.float8_e4m3fn
    q, (k, v), caches = (
        random(2, 1, 4, 32, dtype=fp8),
        random(2, 2, 1, 2, 32, dtype=fp8),
        random(2, 2, 9, 2, 32),
    )
    caches, scales = caches.to(fp8), 0.5 + torch.rand(3, 2, 2)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=8, **descales)
    assert out.dtype == torch.bfloat16
    assert torch.equal(caches[:, :, 8:].float(), torch.stack([k.float(), v.float()]))
    real_q = q.float() * scales[0].repeat_interleave(2, 1)[:, None, :, None]
    real_k, real_v = caches.float() * scales[1:, :, None, :, None]
    assert_close(out, attend(real_q, real_k, real_v)[0])
    out = fa3.flash_attn_func(q, *caches, attention_chunk=6, **descales)
    assert_close(out, attend(real_q, real_k[:, 6:], real_v[:, 6:])[0])


def test_pieces_and_ragged_appends_compile_whole(device):
    (q, k, v), caches, starts = random(3, 5, 2, 32), random(2, 2, 8, 2, 32), int32([0, 3, 5])

    def step(k_cache, v_cache, lengths):
        return fa3.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=lengths, cu_seqlens_q=starts, cu_seqlens_k_new=starts,
            max_seqlen_q=3, attention_chunk=4, causal=True,
        )  # fmt: skip

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    inputs = [[each.clone() for each in caches] for _ in range(2)]
    assert torch.equal(compiled(*inputs[0], int32([2, 5])), step(*inputs[1], int32([2, 5])))
