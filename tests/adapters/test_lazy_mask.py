"""The mask object behaves as the real mask, whatever a model does to it."""

import copy
import pickle

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("transformers", reason="this adapter needs transformers")

import torch

from ptxwheel.transformers.attention import attention_forward
from ptxwheel.transformers.lazy_mask import Pattern, intact_pattern, lazy_mask
from tests.support.adapter_checks import no_unexpected_fallback  # noqa: F401
from tests.support.torch_reference import assert_close, int32, random


def masks():
    """3 queries in a static cache of 7 with 6 filled, a window of 4, and padding in the second row."""
    padding = (torch.arange(7) >= torch.tensor([[0], [3]]))[:, None, None]
    rows = [["1111000", "0111100", "0011110"], ["0001000", "0001100", "0001110"]]
    visible = torch.tensor([[[bit == "1" for bit in row] for row in each] for each in rows])[:, None]
    ours = lazy_mask(
        Pattern(3, 7, True, (3, 3), int32([6, 6]), padding, None), 2, torch.float16, padding.device
    )
    return ours, torch.where(visible, 0, torch.finfo(torch.float16).min).half()


def _written_through_a_view(mask):
    mask[:, :, 1:, :].fill_(-1)
    return mask


def _assigned_to(mask):
    mask[..., 0] = 0
    return mask


KEEP_THE_PATTERN = [
    lambda mask: mask[:, :, -1:, :],
    lambda mask: mask[:, :, 1:, :][:, :, -9:, :7],
    lambda mask: mask.to(mask.device, torch.float16).contiguous(),
]
NEED_THE_VALUES = [
    lambda mask: mask[:, :, :2, :],
    lambda mask: mask[:, :, :, :6],
    lambda mask: mask.to(torch.float32),
    lambda mask: mask.bool(),
    lambda mask: 1 - mask,
    lambda mask: mask.flip(-1).mT,
    lambda mask: mask.data,
    lambda mask: torch.cat([mask, mask], dim=-1),
    lambda mask: torch.add(torch.ones(7), other=mask),
    lambda mask: torch.nn.functional.pad(mask, (1, 0)),
    lambda mask: torch.tensor(mask.tolist()),
    lambda mask: pickle.loads(pickle.dumps(mask)),
    copy.deepcopy,
    _written_through_a_view,
    _assigned_to,
]


@pytest.mark.parametrize("operation", KEEP_THE_PATTERN + NEED_THE_VALUES)
def test_an_operation_gives_what_it_would_on_the_real_mask(device, operation):
    ours, real = masks()
    assert isinstance(ours, torch.Tensor)
    assert (ours.shape, ours.dtype, ours.dim(), len(ours)) == (real.shape, real.dtype, 4, 2)
    found, expected = operation(ours), operation(real)
    assert (intact_pattern(ours) is not None) == (operation in KEEP_THE_PATTERN)
    assert found.dtype == expected.dtype
    assert torch.equal(found, expected)


@pytest.mark.parametrize("operation", [*KEEP_THE_PATTERN, _written_through_a_view, _assigned_to])
def test_attention_sees_what_the_model_did(device, operation):
    ours, real = map(operation, masks())
    q, (k, v) = random(2, 2, real.shape[2], 8), random(2, 2, 2, 7, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, real)
    assert_close(attention_forward(None, q, k, v, ours)[0], expected.transpose(1, 2))
