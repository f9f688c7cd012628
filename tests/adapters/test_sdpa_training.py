"""The gradients and dropout of `scaled_dot_product_attention`, against PyTorch's math backend."""

import contextlib

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

from ptxwheel import UnsupportedError
from ptxwheel.torch import prepare_mask
from ptxwheel.torch import scaled_dot_product_attention as sdpa
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.torch_reference import assert_close, assert_same_gradients, gradients, learned, random

LEARNED_MASK, LARGE_HEADS = ("mask requires a gradient", 32), ("head sizes up to 512", 520)


def by_pytorch(q, k, v, mask=None, **options):
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    with sdpa_kernel(SDPBackend.MATH):
        return torch_sdpa(q.float(), k.float(), v.float(), mask, **options)


@pytest.mark.parametrize(
    ("q", "k", "v", "options"),
    [
        ((2, 4, 5, 32), (2, 2, 9, 32), (2, 2, 9, 32), {"enable_gqa": True, "is_causal": True}),
        ((1, 2, 9, 32), (1, 2, 5, 32), (1, 2, 5, 32), {"is_causal": True, "scale": 0.3}),
        ((1, 6, 5, 32), (1, 2, 7, 32), (1, 3, 7, 32), {"enable_gqa": True}),
        ((1, 1, 5, 32), (2, 3, 7, 32), (7, 16), {}),
        ((2, 2, 2, 5, 32), (2, 1, 2, 7, 32), (2, 2, 7, 32), {}),
        ((5, 20), (7, 20), (7, 3), {}),
        ((1, 2, 5, 512), (1, 1, 9, 512), (1, 1, 9, 512), {"enable_gqa": True}),
    ],
    ids=str,
)
def test_shapes_broadcasting_and_padded_heads(device, q, k, v, options):
    tensors = learned(*q), learned(*k), learned(*v)
    assert_same_gradients(sdpa(*tensors, **options), by_pytorch(*tensors, **options), tensors)


def test_masks_and_a_transposed_query(device):
    (q, k, v), bias = (learned(2, length, 2, 32) for length in (5, 7, 7)), torch.randn(5, 7)
    visible = torch.rand(2, 1, 5, 7) < 0.6
    visible[0, 0, 2] = False
    for mask, plain in (
        (visible, visible),
        (prepare_mask(visible), visible),
        (bias, bias),
        (causal_lower_right(5, 7), torch.ones(5, 7, dtype=torch.bool).tril(2)),
    ):
        out = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), mask)
        assert out.transpose(1, 2).is_contiguous()
        assert_same_gradients(out, by_pytorch(*(x.transpose(1, 2) for x in (q, k, v)), plain), (q, k, v))


@pytest.mark.parametrize(
    ("dtype", "low"),
    [(torch.float16, -1e4), (torch.float32, -1e12), (torch.float32, 1e12), (torch.bfloat16, -3e38)],
)
def test_rows_that_are_far_from_zero_have_pytorchs_gradients(device, dtype, low):
    tensors, mask = [learned(2, 2, 5, 16) for _ in range(3)], torch.zeros(2, 1, 5, 5, dtype=dtype)
    mask[0, :, :3], mask[1, ..., :2] = low, -abs(low)
    mask[0, ..., 4] = -torch.inf
    out, expected = sdpa(*tensors, mask), by_pytorch(*tensors, mask)
    assert_close(out, expected)
    assert_same_gradients(out, expected, tensors)


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_under_autocast_with_a_low_row(device, compiled):
    def layer(*tensors):
        with torch.autocast(device, torch.float16):
            return sdpa(*tensors, mask, dropout_p=0.25)

    q, k = (learned(1, 2, length, 20, dtype=torch.float32) for length in (24, 30))
    v, mask = torch.eye(30).repeat(1, 2, 1, 1).requires_grad_(), torch.zeros(24, 1)
    mask[:5] = -3e38
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    torch.manual_seed(3)
    out = call(q, k, v)  # with the identity for v, these are the weights after dropout
    kept = out != 0
    assert 0.7 < kept.float().mean() < 0.8
    expected = (by_pytorch(q, k, v.detach(), mask) * kept / 0.75) @ v
    assert_close(out, expected)
    for found, wanted in zip(gradients(out, (q, k, v)), gradients(expected, (q, k, v)), strict=True):
        assert_close(found.half(), wanted)
    assert not torch.equal(call(q, k, v), out)
    torch.manual_seed(3)
    assert torch.equal(call(q, k, v), out)


@pytest.mark.parametrize(("reason", "size"), [LEARNED_MASK, LARGE_HEADS])
def test_only_the_backward_pass_falls_back_for_a_gradient_that_the_kernels_lack(
    device, monkeypatch, reason, size
):
    x, mask = learned(1, 2, 5, size), random(5, 5).requires_grad_(size == 32)
    tensors = (x, mask) if mask.requires_grad else (x,)
    out = sdpa(x, x, x[..., :32], mask)
    assert torch.equal(out, sdpa(*[x.detach()] * 2, x.detach()[..., :32], mask.detach()))
    with falls_back(reason):
        assert_same_gradients(out.mul_(1), torch_sdpa(x, x, x[..., :32], mask), tensors)
    monkeypatch.setenv("PTXWHEEL_FALLBACK", "error")
    out = sdpa(x, x, x[..., :32], mask)
    with pytest.raises(UnsupportedError, match=reason):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_learned_mask_with_dropout_or_compiled_goes_to_pytorch_altogether(device, compiled):
    def result(attend):
        torch.manual_seed(1)
        return gradients(attend(q, q, q, mask, 0.0 if compiled else 0.5), mask)[0]

    q, mask = random(1, 2, 5, 32), learned(5, 5)
    with falls_back("mask requires a gradient"):
        found = result(torch.compile(sdpa, fullgraph=True, backend="eager") if compiled else sdpa)
    assert torch.equal(found, result(torch_sdpa))


def test_second_derivatives_are_pytorchs(device):
    def slope(attend):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(attend(x, x, x).sum(), x, create_graph=True)[0]

    x = learned(1, 2, 5, 32)
    with falls_back("second derivatives"):
        found = slope(sdpa)
    assert_same_gradients(found, slope(torch_sdpa), (x,))


@pytest.mark.parametrize("autocast_in_backward", [False, True])
@pytest.mark.parametrize(("reason", "size"), [LEARNED_MASK, LARGE_HEADS])
def test_under_autocast_the_repeat_adds_the_bias_that_the_kernels_added(
    device, monkeypatch, reason, size, autocast_in_backward
):
    def as_on_cuda(q, k, v, mask, *arguments, **options):
        assert mask.dtype == q.dtype, "PyTorch's CUDA kernels refuse this, though its CPU kernel takes it"
        return torch_sdpa(q, k, v, mask, *arguments, **options)

    monkeypatch.setattr("ptxwheel.torch.sdpa.function.pytorch_attention", as_on_cuda)
    x = (random(1, 2, 5, size, dtype=torch.bfloat16) / 4).float().requires_grad_()
    bias = (900 + torch.randn(5, 5)).requires_grad_(size == 32)  # bf16 would round these to multiples of 4
    tensors = (x, bias) if bias.requires_grad else (x,)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(x, x, x[..., :32], bias)
    expected = by_pytorch(x, x, x[..., :32], bias)
    assert_close(out, expected)
    with falls_back(reason), torch.autocast(device, torch.bfloat16, enabled=autocast_in_backward):
        found = gradients(out, tensors)
    for actual, wanted in zip(found, gradients(expected, tensors), strict=True):
        torch.testing.assert_close(actual, wanted, atol=0.03, rtol=0.02)


@pytest.mark.parametrize(("reason", "size"), [LEARNED_MASK, LARGE_HEADS])
def test_under_autocast_a_compiled_call_falls_back_for_those_gradients(device, reason, size):
    def layer(attend):
        with torch.autocast(device, torch.bfloat16):
            return attend(x, x, x[..., :32], bias)

    x, bias = learned(1, 2, 5, size, dtype=torch.float32), torch.randn(5, 5).requires_grad_(size == 32)
    tensors = (x, bias) if bias.requires_grad else (x,)
    with falls_back(reason):
        out = torch.compile(layer, fullgraph=True, backend="aot_eager")(sdpa)
    for found, wanted in zip(gradients(out, tensors), gradients(layer(torch_sdpa), tensors), strict=True):
        assert_close(found.bfloat16(), wanted)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_with_a_learned_bias_stays_on_the_kernels(device, strict):
    class Layer(torch.nn.Module):
        def forward(self, x, bias):
            return sdpa(x, x, x, bias)

    program = torch.export.export(Layer(), (random(1, 2, 5, 32), learned(5, 5)), strict=strict)
    assert torch.ops.ptxwheel.attention.default in [node.target for node in program.graph.nodes]


@pytest.mark.parametrize("leading", [(1, 1), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("size", [8, 520], ids=["on the kernels", "backward on PyTorch"])
@pytest.mark.parametrize(
    ("biases", "dtype", "weight"), [([3000.9, 3000], torch.float32, 0.711), ([1e5, 7e4], torch.bfloat16, 1.0)]
)
def test_a_prepared_mask_keeps_its_values(device, biases, dtype, weight, size, leading):
    q, v = (
        torch.zeros(*leading, 2, size, dtype=torch.float16),
        learned(*leading, 2, 8, dtype=torch.float16),
    )
    out = sdpa(q[..., :1, :], q, v, prepare_mask(torch.tensor([biases], dtype=dtype)))
    with falls_back("head sizes up to 512") if size > 512 else contextlib.nullcontext():
        out.sum().backward()
    weights = torch.tensor([weight, 1 - weight])
    assert_close(out.flatten(), weights @ v.float().view(2, 8))
    assert_close(v.grad[..., 0].flatten(), weights)


def test_a_prepared_mask_is_not_rounded_to_bfloat16_for_pytorch(device):
    q, v = torch.zeros(1, 1, 2, 520, dtype=torch.bfloat16), learned(1, 1, 2, 8, dtype=torch.bfloat16)
    out = sdpa(q[:, :, :1], q, v, prepare_mask(torch.tensor([[1001.0, 1000.0]])))
    with falls_back("head sizes up to 512"):
        out.sum().backward()
    assert_close(v.grad[0, 0, :, 0], torch.tensor([1.0, 0.0]).softmax(0))
