"""`flex_attention` and sparse masks, against attention in float64 under the mask that torch evaluates."""

import operator
import pickle
from collections import UserDict

import numpy as np
import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch.nn.attention import flex_attention as pytorch

import ptxwheel.cpu
import ptxwheel.torch
from benchmarks.attention.sparse_masks import causal_window
from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import attention, flex_attention, prepare_mask
from tests.support.adapter_checks import falls_back, no_unexpected_fallback  # noqa: F401
from tests.support.on_vulkan import device_name, vulkan_attention
from tests.support.torch_reference import assert_close, assert_same_gradients, int32, learned, random


def reference(q, k, v, visible):
    k, v = [x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
    scores = (q.double() @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    return (scores.softmax(-1) * ~blind) @ v, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def check(rule, queries, keys, *, planes=(None, None), heads=(2, 1), batch=1, size=32, block=128):
    tensors = learned(batch, heads[0], queries, size), *[learned(batch, heads[1], keys, size) for _ in "kv"]
    device = tensors[0].device
    blocks = pytorch.create_block_mask(rule, *planes, queries, keys, device, BLOCK_SIZE=block)
    out, aux = flex_attention(
        *tensors, None, blocks, enable_gqa=True, return_aux=pytorch.AuxRequest(lse=True)
    )
    expected = reference(*tensors, pytorch.create_mask(rule, batch, heads[0], queries, keys, device))
    assert_close(out, expected[0])
    assert_close(aux.lse, expected[1])
    assert_same_gradients((out, aux.lse), expected, tensors)


def scattered(b, h, q, k):
    """Cells of all three kinds, in a pattern that differs between sequences and heads."""
    kind = (q // 64 * 5 + k // 64 * 3 + b + 2 * h) % 4
    return (kind == 0) | (kind == 1) & ((q * 7 + k * 11) % 5 < 2)


@pytest.mark.parametrize(
    ("arch", "size"),
    [
        ("8.0", 64),
        ("8.0", 128),
        ("8.0", 256),
        ("9.0", 64),
        ("9.0", 128),
        ("9.0", 256),
        ("7.5", 64),
        ("6.1", 32),
    ],
)
def test_every_family_reads_cells_of_all_kinds(device, monkeypatch, arch, size):
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", arch)
    check(scattered, 150, 330, planes=(1, 2), size=size)


@pytest.mark.vulkan
@pytest.mark.parametrize("family", ["decode", "prefill", "matrix"], ids="vulkan-{}".format)
def test_vulkan_reads_cells_of_all_kinds_and_leaps(monkeypatch, family):
    def rule(b, h, q, k):
        return scattered(b, h, q, k) & ((k < 330) | (k > 2900))

    monkeypatch.setenv("PTXWHEEL_DEVICE", device_name())
    fattn, queries = vulkan_attention(monkeypatch), 2 if family == "decode" else 150
    fattn.override(family=family)
    q, (k, v) = random(2, 2, queries, 64), random(2, 2, 1, 3000, 64)
    blocks = pytorch.create_block_mask(rule, 2, 2, queries, 3000, "cpu")
    expected = reference(q, k, v, pytorch.create_mask(rule, 2, 2, queries, 3000, "cpu"))[0]
    assert_close(fattn(q, k, v, mask=prepare_mask(blocks), layout="bhsd"), expected)
    assert_close(flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), expected)


def test_a_decode_and_masks_for_each_sequence(device):
    check(lambda b, h, q, k: scattered(b, h, q + 100, k), 1, 500, planes=(2, 4), heads=(4, 2), batch=2)


@pytest.mark.parametrize("arch", ["8.0", "9.0"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 9000), (9000, 70)])
def test_the_walks_leap_between_distant_tiles(device, monkeypatch, arch, queries, keys):
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", arch)

    def islands(b, h, q, k):
        far = q if queries > keys else k
        return (far < 3) | (far >= 4415) & (far < 4500) | (far == 8999)

    check(islands, queries, keys, heads=(1, 1))


@pytest.mark.parametrize("block", [16, 96, (64, 256), 256], ids=str)
def test_any_block_size_with_documents_that_a_tensor_holds(device, block):
    document = torch.bucketize(torch.arange(200), torch.tensor([30, 170]))
    check(lambda b, h, q, k: (document[q] == document[k]) & (k <= q), 200, 200, block=block)


def test_a_mask_that_hides_everything_or_nothing(device):
    check(lambda b, h, q, k: k < 0, 70, 130)
    check(pytorch.noop_mask, 70, 130)


def test_the_blocks_decide_before_mask_mod_does(device):
    q, k, v = random(3, 1, 1, 192, 32)
    ones, order = torch.ones(1, 1, 3, dtype=torch.int32), int32([[[[0, 1, 2], [1, 0, 2], [2, 0, 1]]]])
    blocks = pytorch.BlockMask.from_kv_blocks(
        ones, order, ones * int32([0, 0, 1]), order.roll(-1, -1), 64, lambda b, h, q, k: k % 2 == 0
    )
    place = torch.arange(192)
    visible = (place[:, None] // 64 == place // 64) & (place % 2 == 0) | (place[:, None] >= 128) & (
        place < 64
    )
    assert_close(flex_attention(q, k, v, block_mask=blocks), reference(q, k, v, visible)[0])


def test_shared_blocks_with_a_mask_mod_that_tells_sequences_apart(device):
    lengths = torch.tensor([40, 9])
    check(lambda b, h, q, k: k < lengths[b], 5, 50, batch=2)
    check(lambda b, h, q, k: k < lengths[h], 5, 50)


class Cursor:
    def __init__(self):
        self.offset, self.calls = torch.tensor(3), 0

    def rule(self, q, k):
        self.calls += 1
        return k <= q + self.offset


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mask_mod_runs_once_for_all_layers_and_again_when_its_inputs_change(device, mode):
    def matches(offset):
        expected = reference(q, k, v, torch.arange(50) <= offset)[0]
        assert_close(flex_attention(q, k, v, block_mask=blocks), expected)

    with mode():
        cursor, q, (k, v) = Cursor(), random(1, 2, 1, 32), random(2, 1, 2, 50, 32)
        blocks = pytorch.create_block_mask(lambda b, h, q, k: cursor.rule(q, k), None, None, 1, 50, device)
        matches(3)
        before = cursor.calls
        matches(3)
        assert cursor.calls == before + 1, "on one pair, to see that nothing has changed"
        cursor.offset.add_(4)
        matches(7)
        cursor.offset = 20
        matches(20)
        limit = 30
        blocks.mask_mod = pytorch.and_masks(lambda b, h, q, k: k <= limit)
        matches(30)
        limit = 31
        matches(31)
        blocks.kv_num_blocks.zero_()
        matches(-1)


def test_changes_that_leave_no_mark_are_noticed(device):
    def matches(visible):
        assert_close(
            flex_attention(q, k, v, block_mask=blocks), reference(q, k, v, visible(torch.arange(50)))[0]
        )

    def rule(b, h, q, k):
        return state["compare"](
            k, offset + len(cache) + int(array[0]) + torch.as_tensor(array, device=device)[1]
        )

    q, (k, v) = random(1, 2, 1, 32), random(2, 1, 2, 50, 32)
    offset, cache, array, state = torch.tensor(1), [], np.ones(2, int), UserDict(compare=operator.le)
    blocks = pytorch.create_block_mask(rule, None, None, 1, 50, device)
    changes = [lambda: None, lambda: offset.data.add_(1), lambda: cache.append(0)]
    changes += [lambda: array.put(0, 2), lambda: array.put(1, 2)]
    for last, change in enumerate(changes, 3):
        change()
        matches(lambda keys, last=last: keys <= last)
    state["compare"] = operator.ge
    matches(lambda keys: keys >= 7)


def test_a_long_window_evaluates_and_keeps_only_its_edges(device):
    blocks, seen = causal_window(131072, 1024), []
    rule = blocks.mask_mod

    def counted(b, h, q, k):
        seen.append(torch.func.debug_unwrap(q + k).numel())
        return rule(b, h, q, k)

    blocks.mask_mod = counted
    prepared = prepare_mask(blocks)
    assert sum(seen) == blocks.kv_num_blocks.sum() * 128 * 128
    assert prepared.values.nbytes + prepared.classes.nbytes < 3e6


@pytest.mark.parametrize("arch", ["8.0", "9.0"])
def test_hidden_tiles_cost_nothing(monkeypatch, arch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", arch)

    def instructions(keys):
        q, k = torch.zeros(1, 128, 1, 64).half(), torch.zeros(1, 1, 1, 64).half().expand(1, keys, 1, 64)
        one, first = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1, dtype=torch.int32)
        blocks = pytorch.BlockMask.from_kv_blocks(one, first, seq_lengths=(128, keys), compute_q_blocks=False)
        with ptxwheel.cpu.counting() as counts:
            attention(q, k, k, mask=prepare_mask(blocks), num_splits=1)
        return counts.instructions

    assert instructions(2**20) == instructions(2**14)


def test_a_sparse_mask_serves_the_other_calls(device):
    q, k, v = tensors = [learned(1, 2, 130, 32) for _ in range(3)]
    prepared = prepare_mask(pytorch.create_block_mask(scattered, 1, 2, 130, 130, device))
    prepared, visible = (
        pickle.loads(pickle.dumps(prepared)),
        pytorch.create_mask(scattered, 1, 2, 130, 130, device),
    )
    out = ptxwheel.torch.scaled_dot_product_attention(q, k, v, prepared, is_causal=True)
    assert_close(out, reference(q, k, v, visible.tril())[0])
    out = attention(q, k, v, mask=prepared, layout="bhsd", num_splits=2, window=(70, 3))
    assert_close(out, reference(q, k, v, visible.tril(3).triu(-70))[0])
    out = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")(q, k, v, block_mask=prepared)
    assert_same_gradients(out, reference(q, k, v, visible)[0], tensors)


def test_a_block_mask_under_the_compiler(device):
    q, k, v = random(3, 1, 2, 130, 32)
    blocks = pytorch.create_block_mask(scattered, 1, 2, 130, 130, device)
    compiled = torch.compile(flex_attention, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, block_mask=blocks), flex_attention(q, k, v, block_mask=blocks))


@pytest.mark.slow
def test_a_score_mod_goes_to_pytorch(device):
    q, k, v = random(3, 1, 2, 9, 32)
    with falls_back("score_mod"):
        out = flex_attention(q, k, v, lambda score, b, h, q, k: torch.where(k <= q, score, -torch.inf))
    assert_close(out, reference(q, k, v, torch.ones(9, 9, dtype=torch.bool).tril())[0])


def test_wrong_masks_are_refused(device):
    q, k, v = random(3, 1, 2, 9, 32)
    blocks = pytorch.create_block_mask(scattered, None, None, 1, 9, device)
    with pytest.raises(ArgumentError, match="block_mask is for 1 queries"):
        flex_attention(q, k, v, block_mask=blocks)
    with pytest.raises(ArgumentError, match="sparse mask does not broadcast"):
        flex_attention(q, k, v, block_mask=prepare_mask(blocks))
    with pytest.raises(ArgumentError, match="does not broadcast to 1 sequences of 2 heads"):
        flex_attention(q, k, v, block_mask=pytorch.create_block_mask(scattered, 1, 3, 9, 9, device))
    with pytest.raises(ArgumentTypeError, match="must be a BlockMask"):
        flex_attention(q, k, v, block_mask=torch.ones(9, 9))
    with pytest.raises(UnsupportedError, match="pass the BlockMask"):
        flex_attention(q.float(), k.float(), v.float(), block_mask=prepare_mask(blocks))
    with pytest.raises(ArgumentTypeError, match="sparse"):
        ptxwheel.torch.kernel().prepare_mask(torch.ones(1, 9, dtype=torch.bool), out=prepare_mask(blocks))
