"""flash-attn's padding helpers and rotary embedding. They are plain PyTorch, and need no kernel."""

import sys

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.testing import assert_close

from ptxwheel import ArgumentError
from ptxwheel.flash_attn import bert_padding
from ptxwheel.flash_attn.layers import rotary
from ptxwheel.flash_attn.losses.cross_entropy import CrossEntropyLoss
from ptxwheel.flash_attn.ops.triton import cross_entropy
from ptxwheel.flash_attn.ops.triton.rotary import apply_rotary
from ptxwheel.flash_attn.utils import distributed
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


@pytest.mark.parametrize("kind", ["leaf", "unbind", "slice"])
def test_rotating_in_place_works_where_autograd_forbids_it(kind):
    source = torch.randn(2, 2, 5, 3, 8, requires_grad=True)
    plain = source.detach()[0].clone().requires_grad_()
    x = {"leaf": plain.detach().clone().requires_grad_(), "unbind": (source * 1).unbind()[0]}.get(kind)
    x = (source * 1)[0] if x is None else x
    out, expected = rotary.apply_rotary_emb(x, *TABLES, inplace=True), rotary.apply_rotary_emb(plain, *TABLES)
    assert torch.equal(out, expected)
    assert torch.equal(x, expected)
    weights = torch.randn_like(out)
    (found,) = torch.autograd.grad(out, x if kind == "leaf" else source, weights)
    assert_close(found if kind == "leaf" else found[0], torch.autograd.grad(expected, plain, weights)[0])


def test_packed_heads_rotate_in_place_as_a_leaf():
    qkv = torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    copy = qkv.detach().clone().requires_grad_()
    out, expected = [rotary.apply_rotary_emb_qkv_(x, *TABLES) for x in (qkv, copy * 1)]
    assert torch.equal(out, expected)
    assert_close(torch.autograd.grad(out.sum(), qkv), torch.autograd.grad(expected.sum(), copy))


def test_einops_comes_through_bert_padding(monkeypatch):
    einops = pytest.importorskip("einops")
    assert bert_padding.rearrange is einops.rearrange
    monkeypatch.setitem(sys.modules, "einops", None)
    with pytest.raises(ImportError, match=r"ptxwheel.*pip install einops"):
        from ptxwheel.flash_attn.bert_padding import rearrange  # noqa: F401


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("smoothing", "scale", "z_scale"), [(0.0, 1.0, 0.0), (0.2, 0.7, 0.01)])
def test_cross_entropy_in_slices(monkeypatch, smoothing, scale, z_scale, inplace):
    monkeypatch.setattr(cross_entropy, "_SLICE_ELEMENTS", 25)
    source, labels = torch.randn(5, 11, requires_grad=True), torch.tensor([3, -100, 10, 0, 7])
    z_losses = z_scale * (source * scale).logsumexp(1).square() * (labels >= 0)
    expected = z_losses + torch.nn.functional.cross_entropy(
        source * scale, labels, label_smoothing=smoothing, reduction="none"
    )
    found = cross_entropy.cross_entropy_loss(
        source * 1, labels, None, smoothing, scale, z_scale, -100, inplace
    )
    assert_close(found, (expected, z_losses))
    weights = torch.randn(5)
    assert_close(*[torch.autograd.grad(each, source, weights) for each in (found[0], expected)])
    module = CrossEntropyLoss(label_smoothing=smoothing, logit_scale=scale, lse_square_scale=z_scale)
    assert_close(module(source, labels), expected.sum() / 4)


def test_a_label_that_is_no_class_gives_nan():
    losses, _ = cross_entropy.cross_entropy_loss(torch.zeros(3, 4), torch.tensor([4, 1, -2]))
    assert losses.isnan().tolist() == [True, False, True]


def on_two_ranks(rank, store):
    torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    group = torch.distributed.group.WORLD
    x = torch.full((2,), rank + 1.0, requires_grad=True)
    gathered = distributed.all_gather(x, group)
    assert gathered.tolist() == [1, 1, 2, 2]
    assert torch.autograd.grad(gathered, x, torch.arange(4.0))[0].tolist() == [[0, 2], [4, 6]][rank]
    assert distributed.reduce_scatter(x, group).tolist() == [3]
    assert distributed.all_reduce(x * 1, group).tolist() == [3, 3]

    torch.manual_seed(0)
    logits, labels = torch.randn(4, 2, 3, requires_grad=True), torch.tensor([0, 5, -100, 3])
    found, _ = cross_entropy.cross_entropy_loss(logits[:, rank], labels, None, 0.1, process_group=group)
    expected = torch.nn.functional.cross_entropy(
        logits.flatten(1), labels, label_smoothing=0.1, reduction="none"
    )
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(each.sum(), logits)[0][:, rank] for each in (found, expected)])
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_collectives_and_a_vocabulary_shared_by_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_two_ranks, (tmp_path / "store",), nprocs=2)
