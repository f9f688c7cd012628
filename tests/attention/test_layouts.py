"""Views of any strides and alignment, and very many batches or heads."""

import numpy as np
import pytest

from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.on_cpu import cpu_attention, run_only_some_blocks
from tests.support.reference import check


def one_element_in(tensor):
    view = np.empty(tensor.size + 1, tensor.dtype)[1:].reshape(tensor.shape)
    view[...] = tensor
    return view


def stored_as(*order):
    return lambda tensor: tensor.transpose(order).copy().transpose(np.argsort(order))


VIEWS = {
    "one element in": one_element_in,
    "heads first": stored_as(0, 2, 1, 3),
    "columns first": stored_as(3, 0, 1, 2),
    "every other column": lambda tensor: tensor.repeat(2, -1)[..., ::2],
    "reversed rows": lambda tensor: tensor[:, ::-1].copy()[:, ::-1],
    "odd row pitch": lambda tensor: np.pad(tensor, [(0, 0)] * 3 + [(0, 3)])[..., :-3],
}


def assert_same_as_contiguous(family, out, expected):
    # What TMA cannot take goes to another family, which sums in another order.
    if family.family in ("wgmma", "tcgen05"):
        np.testing.assert_allclose(out, expected, atol=2e-3)
    else:
        assert same_bits(out, expected)


@pytest.mark.parametrize("which", ["q", "kv", "out"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.slow
def test_a_view_gives_what_its_copy_gives(family, splits, view, which):
    q, k, v = qkv(2, 37, 140, 2, 2, 40)
    expected = family(q, k, v, causal=True, num_splits=splits)
    tensors = {"q": q, "k": k, "v": v, "out": np.zeros_like(q)}
    for name in ["k", "v"] if which == "kv" else [which]:
        tensors[name] = VIEWS[view](tensors[name])
    assert_same_as_contiguous(family, family(**tensors, causal=True, num_splits=splits), expected)


@pytest.mark.parametrize(("layout", "out_layout"), [("bhsd", None), ("bhsd", "bshd"), ("bshd", "bhsd")])
def test_tensors_with_their_heads_before_their_length(family, splits, layout, out_layout):
    def arranged(tensor, order):
        return tensor.transpose(0, 2, 1, 3).copy() if order == "bhsd" else tensor

    options = {"causal": True, "num_splits": splits, "return_lse": True}
    layouts = {"layout": layout, "out_layout": out_layout}
    for keys in (140, 3):
        tensors = qkv(2, 37, keys, 6, 3, 40, 24)
        expected, expected_lse = family(*tensors, **options)
        expected, given = (
            arranged(expected, out_layout or layout),
            [arranged(each, layout) for each in tensors],
        )
        out, lse = family(*given, **options, **layouts)
        assert same_bits(out, expected) and same_bits(lse, expected_lse) and out.flags.c_contiguous
        assert same_bits(family(*given, out=np.zeros_like(out), **options, **layouts)[0], expected)


@pytest.mark.parametrize("stored", [(1, 150, 2, 64), (2, 150, 1, 64), (2, 1, 2, 64), (2, 150, 2, 1)])
def test_expanded_keys_and_values(family, splits, stored):
    q = normal(2, 37, 2, 64)
    k, v = (np.broadcast_to(normal(*stored, seed=seed), (2, 150, 2, 64)) for seed in (1, 2))
    expected, _ = check(family, q, k.copy(), v.copy(), num_splits=splits)
    assert_same_as_contiguous(family, family(q, k, v, num_splits=splits), expected)


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("dtype", [bool, np.float16, np.float32])
def test_masks_with_odd_strides(family, splits, dtype, prepared):
    stored = (normal(43, 43) > 0).astype(dtype)
    for mask in (stored[:37, 2:], stored.T[:37, :41]):
        check(family, *qkv(1, 37, 41), mask=mask, prepared=prepared, num_splits=splits)


def test_small_vectors_with_strides(family):
    def spread(vector):
        return vector.repeat(3, -1)[..., ::3]

    vectors = {"kv_lengths": ints(70, 33), "kv_starts": ints(1, 9), "kv_batch_index": ints(1, 0)}
    vectors |= {"sinks": normal(2), "alibi_slopes": normal(2, 2, dtype=np.float32) / 16}
    check(family, *qkv(2, 4, 70), **{name: spread(vector) for name, vector in vectors.items()})


@pytest.mark.parametrize("shape", [(65536, 1, 1, 8), (1, 1, 65536, 8)], ids=["batch", "heads"])
def test_more_than_a_grids_y_can_count(monkeypatch, family, shape):
    q, k, v = (normal(*shape, seed=seed) for seed in range(3))
    if family.device != "cpu":
        assert same_bits(family(q, k, v), v)
        return
    # The CPU runs a sample of the blocks, from the first to the last, with one work item to each.
    wide = cpu_attention(monkeypatch, family.target, multiprocessors=65536)
    wide.override(family=family.family)
    run_only_some_blocks(monkeypatch, wide, 771)
    out = wide(q, k, v).reshape(65536, 8)
    assert same_bits(out[::771], v.reshape(65536, 8)[::771])
