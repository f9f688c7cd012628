"""The entry points below the public functions: `flash_attn_2_cuda`, and torch's flash attention operators."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

from ptxwheel.flash_attn import aten, extension
from tests.support.torch_reference import (
    assert_close,
    assert_same_gradients,
    attend,
    int32,
    kept_by,
    learned,
    random,
)


@pytest.fixture
def replaced():
    replacement = aten.Replacement()
    yield
    replacement.remove()


def test_the_extension_fills_or_makes_its_results(device):
    tensors, (d_out, target, dk) = [learned(1, 5, 2, 32) for _ in range(3)], random(3, 1, 5, 2, 32)
    common = None, 0.0, 0.3, True, 2, -1, 0.0
    with torch.no_grad():
        out, lse, _, state = extension.fwd(*tensors, target, *common, False, None)
    found = extension.bwd(d_out, *tensors, out, lse, None, dk, None, *common, False, None, state)
    expected = attend(*tensors, 0.3, True, (2, -1))[0]
    assert out is target
    assert found[1] is dk
    assert_close(out, expected)
    assert_close(torch.stack(found[:3]), torch.stack(torch.autograd.grad(expected, tensors, d_out.double())))


def test_the_extension_appends_to_a_cache(device):
    (q, k, v), caches = random(3, 1, 1, 2, 32), random(2, 1, 8, 2, 32)
    out, lse = extension.fwd_kvcache(q, *caches, k, v, int32([3]))
    assert torch.equal(caches[:, :, 3:4], torch.stack([k, v]))
    assert_close(out, attend(q, *caches[:, :, :4])[0])
    assert lse.shape == (1, 2, 1)


def test_torchs_varlen_attention_with_gradients(device, replaced):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    q, k, v = tensors = [learned(9, 2, 32) for _ in range(3)]
    starts = int32([0, 4, 9])
    out = varlen.varlen_attn(q, k, v, starts, starts, 5, 5, window_size=(2, 0), scale=0.3)
    parts = [
        attend(q[rows], k[rows], v[rows], 0.3, window_size=(2, 0))[0] for rows in (slice(4), slice(4, 9))
    ]
    assert_close(out, torch.cat(parts))
    assert_same_gradients(out, torch.cat(parts), tensors)


def test_torchs_varlen_attention_from_pages_into_an_output(device, replaced):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    (q, out), (k, v) = random(2, 2, 2, 32), random(2, 3, 4, 2, 32)
    pages = {"seqused_k": int32([3]), "block_table": int32([[2, 0]])}
    varlen.varlen_attn_out(out, q, k, v, int32([0, 2]), None, 2, 8, **pages)
    assert_close(out, attend(q, k[2, :3], v[2, :3])[0])


def test_torchs_operator_keeps_the_layout_and_repeats_its_dropout(device, replaced):
    tensors = [learned(1, 2, 6, 32).transpose(1, 2) for _ in range(3)]
    out, _, state, *_ = torch.ops.aten._flash_attention_forward(*tensors, None, None, 6, 6, 0.25, True, False)
    expected = attend(*tensors, causal=True, kept=kept_by(0.25, state.view(torch.int64)[0], 1, 2, 6, 6))[0]
    assert out.stride() == tensors[0].stride()
    assert_close(out, expected)
    assert_same_gradients(out, expected, tensors)
