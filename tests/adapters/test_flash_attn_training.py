"""Gradients and dropout through `ptxwheel.flash_attn`."""

import functools
from itertools import pairwise

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel import ArgumentError, UnsupportedError, flash_attn
from ptxwheel.flash_attn import flash_attn_interface as interface
from ptxwheel.flash_attn.bert_padding import pad_input, unpad_input
from ptxwheel.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb_torch
from tests.support.torch_reference import (
    assert_close,
    assert_same_gradients,
    attend,
    int32,
    kept_by,
    learned,
    random,
)

STARTS = [0, 11, 11, 40]


def through(name, qkv, **options):
    """Calls one of the six functions on `[..., 3, heads, head size]`."""
    parts = (qkv,) if "qkvpacked" in name else qkv.unbind(-3)
    if "kvpacked" in name.split("_"):
        parts = parts[0], qkv[..., 1:, :, :]
    if "varlen" in name:
        starts = int32(STARTS)
        parts += (starts, 29) if "qkvpacked" in name else (starts, starts, 29, 29)
    return getattr(flash_attn, f"flash_attn_{name}")(*parts, **options)


@pytest.mark.parametrize("packing", ["func", "kvpacked_func", "qkvpacked_func"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_each_function_trains_with_the_dropout_that_it_reports(device, varlen, packing):
    qkv = learned(40, 3, 2, 27) if varlen else learned(2, 20, 3, 2, 27)
    options = {"window_size": (9, 2), "softcap": 4.0, "alibi_slopes": torch.rand(2) / 4}
    out, _, signed = through(
        varlen + packing, qkv, dropout_p=0.25, deterministic=True, return_attn_probs=True, **options
    )
    assert signed.shape == (3 if varlen else 2, 2, 128, 128)
    assert 0.2 < (signed < 0).sum() / (signed != 0).sum() < 0.3

    expected = []
    for x, weights in zip([qkv[a:b] for a, b in pairwise(STARTS)] if varlen else qkv, signed, strict=True):
        if length := len(x):
            assert not weights[:, length:].any() and not weights[..., length:].any()
            weights = weights[:, :length, :length].double()
            identity = torch.eye(length)[:, None].expand(-1, 2, -1)
            softmax = attend(x[:, 0], x[:, 1], identity, **options)[0].transpose(0, 1)
            assert_close((weights.abs() / weights.abs().sum(-1, keepdim=True)).float(), softmax)
            expected.append(attend(*x.unbind(1), kept=(weights > 0) / 0.75, **options)[0])
    expected = torch.cat(expected).view(out.shape)
    assert_close(out, expected)
    assert_same_gradients(out, expected, (qkv,))


def test_a_dropped_weight_that_underflows_keeps_its_sign(device):
    q, k = 30 * random(1, 4, 2, 32), random(1, 200, 1, 32)
    *_, signed, state = interface._flash_attn_forward(q, k, k, 0.5, 1.0, False, -1, -1, 0.0, None, True)
    assert torch.equal(signed[:, :, :4, :200] >= 0, kept_by(0.5, state[0], 1, 2, 4, 200) != 0)


def test_a_compiled_step_with_dropout(device):
    qkv = learned(2, 20, 3, 2, 32)
    call = functools.partial(flash_attn.flash_attn_qkvpacked_func, causal=True, return_attn_probs=True)
    out, _, signed = torch.compile(call, fullgraph=True, backend="aot_eager")(qkv, 0.25)
    expected, _ = attend(*qkv.unbind(2), causal=True, kept=(signed[..., :20, :20] > 0) / 0.75)
    assert_same_gradients(out, expected, (qkv,))


def test_gradients_pass_through_rotary_embedding_and_unpadding(device):
    x, rotary, lengths = learned(2, 9, 3, 2, 32), RotaryEmbedding(16), (9, 4)
    present = torch.arange(9) < torch.tensor(lengths)[:, None]
    packed, indices, starts, longest, _ = unpad_input(rotary(x.clone()), present)
    out = pad_input(flash_attn.flash_attn_varlen_qkvpacked_func(packed, starts, longest), indices, 2, 9)

    q, k = (
        apply_rotary_emb_torch(x[:, :, i].double(), rotary._cos_cached, rotary._sin_cached) for i in (0, 1)
    )
    expected = [attend(q[i, :n], k[i, :n], x[i, :n, 2])[0] for i, n in enumerate(lengths)]
    assert_same_gradients(out, torch.nn.utils.rnn.pad_sequence(expected, batch_first=True), (x,))


def test_the_private_backward_pass_serves_ring_attention(device):
    q, k, v, d_out = learned(1, 4, 2, 32), learned(1, 12, 2, 32), learned(1, 12, 2, 32), random(1, 4, 2, 32)
    options = 0.0, 0.2, False, -1, -1, 0.0, None, False
    out, lse, *_ = interface._flash_attn_forward(q, k, v, *options)
    dq_parts, dk, dv = torch.empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for dq, keys in zip(dq_parts, (slice(5), slice(5, 12)), strict=True):
        block = k[:, keys], v[:, keys], out, lse, dq, dk[:, keys], dv[:, keys]
        interface._wrapped_flash_attn_backward(d_out, q, *block, *options)
    expected = torch.autograd.grad(attend(q, k, v, 0.2)[0], (q, k, v), d_out.double())
    for found, wanted in zip((dq_parts.sum(0).half(), dk, dv), expected, strict=True):
        assert_close(found, wanted)
    with pytest.raises(ArgumentError, match="dk has shape"):
        interface._flash_attn_backward(d_out, q, k, v, out, lse, None, dk[:, :5], dv, *options)


def test_the_private_functions_hand_over_the_dropout_pattern(device):
    tensors, d_out, starts = [learned(9, 2, 32) for _ in range(3)], random(9, 2, 32), int32([0, 9])
    options = starts, starts, 9, 9, 0.3, 0.2, True, -1, -1, 0.0, None, False
    out, lse, nothing, state = interface._flash_attn_varlen_forward(*tensors, *options)
    assert nothing.numel() == 0
    found = torch.empty(3, 9, 2, 32, dtype=torch.float16)
    interface._flash_attn_varlen_backward(d_out, *tensors, out, lse, *found, *options, rng_state=state)
    expected, _ = attend(*tensors, 0.2, True, kept=kept_by(0.3, state[0], 1, 2, 9, 9)[0])
    assert_close(found, torch.stack(torch.autograd.grad(expected, tensors, d_out.double())))
    with pytest.raises(ArgumentError, match="rng_state must be"):
        interface._flash_attn_varlen_backward(d_out, *tensors, out, lse, *found, *options)


def test_a_paged_cache_has_no_backward_pass(device):
    q, pages, starts = learned(3, 2, 32), random(1, 4, 2, 32), int32([0, 3])
    out = flash_attn.flash_attn_varlen_func(q, pages, pages, starts, starts, 3, 3, block_table=int32([[0]]))
    with pytest.raises(UnsupportedError, match="does not take block_table"):
        out.sum().backward()


def test_heads_of_512(device):
    qkv = learned(1, 9, 3, 2, 512)
    expected = attend(*qkv.unbind(2), causal=True)[0]
    assert_same_gradients(through("func", qkv, causal=True), expected, (qkv,))
