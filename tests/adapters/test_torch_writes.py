"""Whatever writes to a tensor tells autograd, so that no backward pass runs on values that have changed."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch

import ptxwheel.torch
from ptxwheel.torch import attention, prepare_mask
from tests.adapters.reference import int32, learned, random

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
