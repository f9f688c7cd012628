"""Whatever writes to a tensor tells autograd, so that no backward pass runs on values that have changed."""

from unittest import mock

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch import Tensor

import ptxwheel.torch
from ptxwheel import flash_attn_interface as fa3
from ptxwheel.bundle import SourceParameter
from ptxwheel.devices import open_device
from ptxwheel.flash_attn.layers.rotary import apply_rotary_emb
from ptxwheel.launch.function import Function
from ptxwheel.torch import attention, custom_op, prepare_mask, scaled_dot_product_attention
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.tiny_kernels import INFO
from tests.support.torch_reference import assert_same_gradients, int32, learned, random

MODIFIED = "modified by an inplace operation"


def test_refilling_a_prepared_mask_before_the_backward_pass_is_an_error(device):
    q, prepared = learned(1, 4, 1, 8), prepare_mask(torch.ones(4, 4, dtype=torch.bool).tril())
    out = attention(q, q, q, mask=prepared)
    ptxwheel.torch.kernel().prepare_mask(torch.ones(4, 4, dtype=torch.bool), out=prepared)
    with pytest.raises(RuntimeError, match=MODIFIED):
        out.sum().backward()


WRITERS = {
    "out": lambda fattn, x, target: fattn(x, x, x, out=target),
    "k_cache": lambda fattn, x, target: fattn.append(target, x.clone(), x, x, int32([0])),
    "v_cache": lambda fattn, x, target: fattn.append(x.clone(), target, x, x, int32([0])),
    "torch.append": lambda fattn, x, target: ptxwheel.torch.append(target, x.clone(), x, x, int32([0])),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_written_tensor_is_noticed_and_one_that_is_read_is_not(device, writer):
    (x, target), gain = [random(1, 4, 1, 8) for _ in range(2)], learned(1)
    with_read, with_written = (gain * x).sum(), (gain * target).sum()
    WRITERS[writer](ptxwheel.torch.kernel(), x, target)
    assert torch.equal(torch.autograd.grad(with_read, gain)[0], x.sum()[None])
    with pytest.raises(RuntimeError, match=MODIFIED):
        with_written.backward()


def test_inference_tensors_have_no_version_and_are_still_written(device):
    fattn, x = ptxwheel.torch.kernel(), random(1, 4, 1, 8)
    with torch.inference_mode():
        out, prepared = torch.zeros_like(x), prepare_mask(torch.zeros(4, 4, dtype=torch.bool))
    for is_inference in (True, False):
        visible = torch.rand(4, 4) < 0.7
        with torch.inference_mode(is_inference):
            fattn(x, x, x, mask=fattn.prepare_mask(visible, out=prepared), out=out)
        assert torch.equal(out, fattn(x, x, x, mask=visible))


def test_pytorchs_repeat_of_a_call_notices_a_refilled_mask(device):
    q, prepared = learned(1, 1, 4, 520), prepare_mask(torch.ones(4, 4, dtype=torch.bool).tril())
    out = scaled_dot_product_attention(q, q, q[..., :8], prepared)
    ptxwheel.torch.kernel().prepare_mask(torch.ones(4, 4, dtype=torch.bool), out=prepared)
    with pytest.raises(RuntimeError, match=MODIFIED), falls_back("head sizes up to 512"):
        out.sum().backward()


def test_a_mask_from_inference_mode_can_be_repeated(device):
    q = learned(1, 1, 4, 520)
    with torch.inference_mode():
        prepared = prepare_mask(torch.ones(4, 4, dtype=torch.bool).tril())
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q[..., :8], is_causal=True)
    with falls_back("head sizes up to 512"):
        assert_same_gradients(scaled_dot_product_attention(q, q, q[..., :8], prepared), expected, (q,))


def test_flash_attns_functions_that_write_in_place_are_noticed(device):
    x, (cos, sin) = random(1, 4, 1, 8), random(2, 4, 4)
    out, lse, *_ = fa3._flash_attn_forward(x, x, x)
    for write in (
        lambda target: apply_rotary_emb(target, cos, sin, inplace=True),
        lambda target: fa3.flash_attn_with_kvcache(x, target, x.clone(), x, x, cache_seqlens=0),
        lambda target: fa3._flash_attn_forward(x, x, x, out_=target),
        lambda target: fa3._flash_attn_backward(x, x, x, x, out, lse, dk=target),
        lambda target: fa3.flash_attn_combine(out[None], lse.mT[None], out=target),
    ):
        target = x.clone()
        loss = (learned(1) * target).sum()
        write(target)
        with pytest.raises(RuntimeError, match=MODIFIED):
            loss.backward()


@custom_op("tests::saxpy", kernel="fattn", package="ptxwheel", mutates="y")
def saxpy(fattn, x: Tensor, y: Tensor) -> None:
    """Its kernel declares both pointers without const."""
    types = "int", "float", "float*", "float*"
    info = INFO.functions["saxpy"]._replace(source_parameters=[SourceParameter("", each) for each in types])
    Function("saxpy", info, open_device("cpu"), lambda device: mock.Mock())(4, 2.0, x, y, grid=1, block=32)


def test_in_an_operator_mutates_says_what_is_written(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    x, y = torch.ones(4), torch.ones(4)
    saxpy(x, y)
    saxpy(x, y=y)
    assert (x._version, y._version) == (0, 2)
    saxpy.__wrapped__(None, x, y)
    assert (x._version, y._version) == (1, 3)


def test_an_operators_backward_pass_notices_a_write_to_a_tensor_in_a_list(device):
    @custom_op("tests::weigh", kernel="fattn", package="ptxwheel", fake=lambda x, _: torch.empty_like(x))
    def weigh(fattn, x: Tensor, weights: list[Tensor]) -> Tensor:
        return x * weights[0]

    weigh.register_backward(lambda gradient, x, weights: (gradient * weights[0], [None]))
    x, weight = learned(3), random(3)
    loss = weigh(x, [weight]).sum()
    assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], weight)
    weight.zero_()
    with pytest.raises(RuntimeError, match=MODIFIED):
        loss.backward()
