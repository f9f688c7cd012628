"""`ptxwheel.flash_attn` against the signatures and meaning that flash-attn 2.8 documents."""

import inspect
from itertools import pairwise

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import numpy as np
import torch

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError, flash_attn
from ptxwheel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ptxwheel.flash_attn import flash_attn_interface as interface
from tests.support.torch_reference import assert_close, attend, int32, random, rotate

OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
SEQUENCES = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {SEQUENCES}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {SEQUENCES}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", sorted({*flash_attn.__all__} - {"install"}))
def test_signatures(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.3},
        {"window_size": (5, 2)},
        {"window_size": [-7, 3]},
        {"causal": True, "window_size": (4, 4), "softcap": 1.5},
    ],
    ids=str,
)
def test_options(device, options):
    q, k, v = random(2, 9, 4, 64), random(2, 21, 2, 64), random(2, 21, 2, 64)
    out, lse, probabilities = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    expected = attend(q, k, v, **options)
    assert_close(out, expected[0])
    assert_close(lse, expected[1])
    assert (lse.dtype, probabilities.numel()) == (torch.float32, 0)
    assert torch.equal(flash_attn_func(q, k, v, **options, deterministic=True), out)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(device, shape):
    q, k, slopes = random(2, 5, 4, 32), random(2, 11, 4, 32), torch.rand(shape)
    assert_close(flash_attn_func(q, k, k, alibi_slopes=slopes), attend(q, k, k, alibi_slopes=slopes)[0])


def test_a_head_size_that_is_no_multiple_of_8(device):
    q, k, v = random(3, 1, 7, 2, 59)
    assert_close(flash_attn_func(q, k, v, causal=True), attend(q, k, v, causal=True)[0])
    assert_close(flash_attn_with_kvcache(q, k, v, return_softmax_lse=True)[0], attend(q, k, v)[0])


def test_packed_forms(device):
    qkv, starts = random(2, 6, 3, 2, 32), int32([0, 6, 12])
    options = (0.0, 0.2, True, (3, -1))
    expected, flat = flash_attn_func(*qkv.unbind(2), *options), qkv.flatten(0, 1)
    assert_close(expected, attend(*qkv.unbind(2), *options[1:])[0])
    assert torch.equal(flash_attn.flash_attn_qkvpacked_func(qkv, *options), expected)
    assert torch.equal(flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), expected)
    for out in (
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, starts, 6, *options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], starts, starts, 6, 6, *options),
    ):
        assert_close(out, expected.flatten(0, 1))
    with pytest.raises(ArgumentError, match=r"kv must be \[batch, length, 2, heads, head size\]"):
        flash_attn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


def paged(caches, page_size):
    """Caches of [batch, length, ...] as shuffled pages, and their table."""
    batch, length = caches[0].shape[:2]
    table = torch.randperm(batch * length // page_size)
    pages = [cache.reshape(-1, page_size, *cache.shape[2:])[table.argsort()] for cache in caches]
    return *pages, table.view(batch, -1).int()


@pytest.mark.parametrize("is_paged", [False, True])
def test_variable_lengths(device, is_paged):
    starts, lengths = [0, 3, 3, 20], [8, 5, 17]
    q, (k, v) = random(20, 4, 64), random(2, 3, 24, 2, 64)
    *caches, table = paged((k, v), 8)
    if not is_paged:
        caches, table = [torch.cat([x[b, :n] for b, n in enumerate(lengths)]) for x in (k, v)], None
    sequences = int32(starts), int32([0, 8, 13, 30]), 17, torch.tensor(17)
    out, lse, _ = flash_attn_varlen_func(
        q, *caches, *sequences, causal=True, block_table=table, return_attn_probs=True
    )
    expected = [
        attend(q[first:last], k[b, : lengths[b]], v[b, : lengths[b]], causal=True)
        for b, (first, last) in enumerate(pairwise(starts))
    ]
    assert_close(out, torch.cat([each[0] for each in expected]))
    assert_close(lse, torch.cat([each[1] for each in expected], dim=1))


@pytest.mark.parametrize("layout", ["plain", "indexed", "left-padded", "paged"])
@pytest.mark.parametrize(
    ("rotary", "options"),
    [
        (None, {"causal": True}),
        ("interleaved", {"causal": True}),
        ("halves", {"window_size": (6, 0)}),
        ("halves", {}),
    ],
    ids=str,
)
def test_appending_to_a_cache(device, layout, rotary, options):
    q, (k, v), (k_cache, v_cache) = random(2, 3, 4, 64), random(2, 2, 3, 2, 64), random(2, 3, 32, 2, 64)
    lengths, rows = [7, 29], [2, 0] if layout == "indexed" else [0, 1]
    pads = [2, 9] if layout == "left-padded" else [0, 0]
    angles = 6 * torch.rand(32, 16)
    cos, sin = angles.cos().half(), angles.sin().half()

    expected, k_after, v_after = [], k_cache.clone(), v_cache.clone()
    for b, (row, first, length) in enumerate(zip(rows, pads, lengths, strict=True)):
        queries, keys, positions = q[b], k[b], torch.arange(length, length + 3)
        if rotary:
            keys = rotate(keys, cos, sin, positions, rotary == "interleaved")
            where = positions if options else positions[:1]  # with no causality, all share one position
            queries = rotate(queries, cos, sin, where, rotary == "interleaved")
        k_after[row, positions], v_after[row, positions] = keys, v[b]
        seen = slice(first, length + 3)
        expected.append(attend(queries, k_after[row, seen], v_after[row, seen], **options)[0])

    given = {"cache_seqlens": int32(lengths), "rotary_interleaved": rotary == "interleaved"}
    given |= {"rotary_cos": cos, "rotary_sin": sin} if rotary else {}
    given |= {"cache_batch_idx": int32(rows)} if layout == "indexed" else {}
    given |= {"cache_leftpad": int32(pads)} if layout == "left-padded" else {}
    if layout == "paged":
        k_cache, v_cache, table = paged((k_cache, v_cache), 4)
        given["block_table"] = table[:2]
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **given, **options)

    if layout == "paged":
        k_cache, v_cache = k_cache[table].flatten(1, 2), v_cache[table].flatten(1, 2)
    assert_close(out, torch.stack(expected))
    assert_close(k_cache, k_after)
    assert torch.equal(v_cache, v_after)
    assert given["cache_seqlens"].tolist() == lengths


def test_one_length_for_the_batch_and_forced_splits(device):
    q, (k, v) = random(2, 1, 4, 64), random(2, 2, 200, 1, 64)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=150, num_splits=3, return_softmax_lse=True)
    expected = attend(q, k[:, :150], v[:, :150])
    assert_close(out, expected[0])
    assert_close(lse, expected[1])


def test_a_sequence_that_overflows_its_cache_is_nan_and_the_others_are_right(device):
    q, k, v = random(3, 2, 4, 1, 64)
    k_cache, v_cache = random(2, 2, 8, 1, 64)
    held = v_cache[0].clone()
    out = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=int32([6, 4]))
    assert out[0].isnan().all() and torch.equal(v_cache[0], held)
    assert torch.equal(v_cache[1, 4:], v[1])
    assert_close(out[1:], attend(q[1:], k_cache[1:], v_cache[1:])[0])


def test_a_compiled_decoding_step_updates_its_cache(device):
    angles = torch.rand(16, 8)

    def step(qkv, caches, lengths, cos, sin):
        q, k, v = qkv
        return flash_attn_with_kvcache(q, *caches, k, v, cos, sin, lengths, causal=True) + 1

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    caches = random(2, 2, 16, 2, 32)
    others = [cache.clone() for cache in caches]
    for length in (3, 4):
        qkv, rest = random(3, 2, 1, 2, 32), (int32([length, 9]), angles.cos(), angles.sin())
        assert torch.equal(compiled(qkv, others, *rest), step(qkv, list(caches), *rest))
    assert torch.equal(torch.stack(others), caches)


def test_refusals_leave_the_cache_alone(device):
    q, cache = random(1, 2, 2, 32), torch.zeros(1, 8, 2, 32, dtype=torch.float16)
    with pytest.raises(ArgumentError, match="dropout_p is a probability"):
        flash_attn_func(q, q, q, 1.5)
    with pytest.raises(ArgumentTypeError, match="k must be a torch tensor"):
        flash_attn_func(q, None, q)
    with pytest.raises(ArgumentError, match="cache_seqlens is 7 and k adds 2, but the cache holds 0 to 8"):
        flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=7)
    with pytest.raises(ArgumentError, match="need all of k, v and cache_seqlens"):
        flash_attn_with_kvcache(q, cache, cache, q, q)
    with pytest.raises(UnsupportedError, match="no backward pass"):
        flash_attn_with_kvcache(q, cache, cache, q.clone().requires_grad_(), q, cache_seqlens=0)
    assert not cache.any()


def test_tensors_in_the_place_of_numbers(device):
    q, (k, v) = random(2, 5, 2, 32), random(2, 2, 9, 2, 32)
    numbers = {"softmax_scale": 0.25, "window_size": [3, 0], "softcap": 2.0, "causal": True}
    tensors = {name: torch.tensor(value) for name, value in numbers.items()}
    assert torch.equal(
        flash_attn_func(q, k, v, torch.tensor(0.0), **tensors), flash_attn_func(q, k, v, **numbers)
    )
    expected = flash_attn_with_kvcache(q, k, v, cache_seqlens=7, **numbers)
    for length in (torch.tensor(7), np.int64(7)):
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=torch.tensor(0), **tensors)
        assert torch.equal(out, expected)
    with pytest.raises(ArgumentTypeError, match="softmax_scale must be one number"):
        flash_attn_func(q, k, v, softmax_scale=torch.ones(2))
    with pytest.raises(UnsupportedError, match="softmax_scale requires a gradient"):
        flash_attn_func(q, k, v, softmax_scale=torch.ones((), requires_grad=True))


def test_the_private_forward_passes_serve_ring_attention(device):
    q, (k, v) = random(1, 4, 2, 32), random(2, 1, 12, 2, 32)
    parts = [
        interface._wrapped_flash_attn_forward(q, *half, 0.0, 0.2, False, -1, -1, 0.0, None, False)
        for half in zip(k.chunk(2, dim=1), v.chunk(2, dim=1), strict=True)
    ]
    outs, lses, probabilities, states = map(torch.stack, zip(*parts, strict=True))
    joined = (lses.softmax(0).mT[..., None] * outs).sum(0).half()
    assert_close(joined, attend(q, k, v, softmax_scale=0.2)[0])
    assert (probabilities.numel(), states.shape) == (0, (2, 2))

    keys = {"leftpad_k": int32([0, 2]), "seqused_k": int32([4, 6])}
    sequences = int32([0, 1, 4]), int32([0, 5, 12]), 3, 7
    out, *_ = interface._flash_attn_varlen_forward(q[0], k[0], v[0], *sequences, 0.0, None, True, **keys)
    assert_close(out[:1], attend(q[0, :1], k[0, :4], v[0, :4], causal=True)[0])
    assert_close(out[1:], attend(q[0, 1:], k[0, 7:11], v[0, 7:11], causal=True)[0])
