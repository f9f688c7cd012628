"""flash-attn's padding helpers and rotary embedding. They are plain PyTorch, and need no kernel."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.testing import assert_close

from ptxwheel import ArgumentError
from ptxwheel.flash_attn import bert_padding
from ptxwheel.flash_attn.layers import rotary
from ptxwheel.flash_attn.ops.triton.rotary import apply_rotary
from tests.support.torch_reference import int32, rotate

ANGLES = torch.arange(20.0)[:, None] * 10000 ** -(torch.arange(4) / 4)
TABLES = ANGLES.cos(), ANGLES.sin()


def rotated(x, offsets, interleaved=False, tables=TABLES):
    rows = zip(x, offsets, strict=True)
    return torch.stack([rotate(row, *tables, torch.arange(len(row)) + at, interleaved) for row, at in rows])


def test_padding_is_taken_out_and_put_back():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    packed, indices, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == (
        [0, 1, 5, 6, 7],
        [0, 2, 5],
        3,
        [2, 3],
    )
    assert starts.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(packed, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())

    *_, starts, longest, used = bert_padding.unpad_input(x, mask, torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]))
    assert (starts.tolist(), longest, used.tolist()) == ([0, 4, 7], 4, [2, 3])


def test_rows_that_hold_several_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    packed, _, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4, 1), lengths
    )
    assert (packed[:, 0].tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_offsets_and_packing(interleaved):
    x = torch.randn(2, 5, 3, 12)
    plain = rotary.apply_rotary_emb_torch(x, *(table[:5] for table in TABLES), interleaved)
    assert_close(plain, rotated(x, [0, 0], interleaved))
    assert_close(rotary.apply_rotary_emb(x, *TABLES, interleaved, False, 3), rotated(x, [3, 3], interleaved))
    expected, offsets = rotated(x, [7, 2], interleaved), int32([7, 2])
    assert_close(rotary.apply_rotary_emb(x, *TABLES, interleaved, False, offsets), expected)
    assert_close(apply_rotary(expected, *TABLES, offsets, interleaved=interleaved, conjugate=True), x)

    packed = torch.cat([x[0, :2], x[1]])
    assert rotary.apply_rotary_emb(packed, *TABLES, interleaved, True, offsets, int32([0, 2, 7]), 5) is packed
    assert_close(packed, torch.cat([expected[0, :2], expected[1]]))
    with pytest.raises(ArgumentError, match="have 20 positions, but 16 to 21 are needed"):
        rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=16)


def test_gradients_flow_through_a_rotation_in_place():
    qkv = torch.randn(1, 3, 3, 1, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: rotary.apply_rotary_emb_qkv_(x.clone(), *TABLES), qkv)


def test_the_module_in_each_layout():
    module, qkv = rotary.RotaryEmbedding(8).half(), torch.randn(2, 5, 3, 2, 12)
    expected = torch.stack(
        [rotated(qkv[:, :, 0], [4, 9]), rotated(qkv[:, :, 1], [4, 9]), qkv[:, :, 2]], dim=2
    )
    offsets = {"seqlen_offset": int32([4, 9])}
    assert_close(module(qkv.clone(), **offsets), expected)
    assert_close(module(qkv.flatten(2, 3).clone(), **offsets, num_heads_q=2), expected.flatten(2, 3))
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), **offsets, max_seqlen=20)
    assert_close(torch.cat([q[:, :, None], kv], dim=2), expected)
    assert not module.state_dict()


def test_xpos_scales_a_score_by_its_distance():
    qkv = torch.zeros(1, 6, 3, 1, 2)
    qkv[..., 0] = 1
    q, k, _ = rotary.RotaryEmbedding(2, scale_base=4)(qkv)[0, :, :, 0].unbind(1)
    distance = torch.arange(6.0)[:, None] - torch.arange(6.0)
    assert_close(q @ k.T, distance.cos() * (0.4 / 1.4) ** (distance / 4))
