"""Causal, window, length and explicit masks, and what is applied around them."""

import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptxwheel
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.reference import BFLOAT16, FLOAT16, assert_right, check

raw_and_prepared = pytest.mark.parametrize("prepared", [False, True], ids=["raw", "prepared"])


def visible(*shape, share=0.6):
    return np.random.default_rng(shape).random(shape) < share


def counting_values(queries, keys, values=None):
    """Q = 0, so that each output is the mean of the values that its row sees."""
    q, k, v = qkv(1, queries, keys, heads=1)
    v[0] = np.array(values or range(1, keys + 1))[:, None, None]
    return np.zeros_like(q), k, v


@pytest.mark.parametrize(("queries", "keys", "expected"), [(2, 5, [2.5, 3]), (5, 2, [0, 0, 0, 1, 1.5])])
def test_causal_is_aligned_bottom_right(family, splits, queries, keys, expected):
    out = family(*counting_values(queries, keys), causal=True, num_splits=splits)
    assert out[0, :, 0, 0].tolist() == expected


def test_the_cap_comes_before_the_mask(family, splits):
    out = family(
        *counting_values(1, 2, [0, 100]), softcap=1.0, mask=np.array([True, False]), num_splits=splits
    )
    assert not out.any()


@raw_and_prepared
def test_a_row_with_every_key_hidden(family, splits, prepared):
    mask = visible(9, 300)
    mask[4] = False
    out, lse = check(family, *qkv(1, 9, 300), mask=mask, prepared=prepared, num_splits=splits)
    assert not out[0, 4].any() and np.isneginf(lse[0, :, 4]).all()


@pytest.mark.parametrize("window", [(0, 0), (17, 0), (130, -1), (-1, 70), (64, 64), (10**12, 10**12)])
def test_windows(family, splits, window):
    check(family, *qkv(1, 200, 330, heads=1), window=window, num_splits=splits)


def test_causal_narrows_a_window(family):
    check(family, *qkv(1, 40, 90), window=[20, 20], causal=True)


@pytest.mark.parametrize(
    "shape", [(150,), (70, 150), (2, 1, 1, 150), (1, 4, 70, 150), (2, 4, 70, 1), (4, 1, 1)]
)
@raw_and_prepared
def test_masks_broadcast(family, shape, prepared):
    check(family, *qkv(2, 70, 150, 4, 2), mask=visible(*shape), prepared=prepared)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, np.dtype(np.float32)], ids=str)
@raw_and_prepared
@pytest.mark.slow
def test_additive_masks_hide_by_infinity_or_by_their_lowest_value(family, splits, dtype, prepared):
    mask = (np.round(normal(40, 300, dtype=np.float32) * 8) / 4).astype(dtype)  # exact in fp16
    mask[~visible(40, 300)] = -np.inf
    mask[:, 100:280] = mask[7] = ml_dtypes.finfo(dtype).min
    out, _ = check(family, *qkv(1, 40, 300), mask=mask, prepared=prepared, num_splits=splits)
    assert not out[0, 7].any()


def test_a_raw_mask_is_not_rounded(family):
    mask = np.array([1000.0, 1000.2], np.float32)  # one and the same in fp16
    out = family(*counting_values(1, 2, [0, 1]), mask=mask)
    assert out[0, 0, 0, 0] == pytest.approx(1 / (1 + np.exp(-0.2)), abs=1e-3)


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float32)], ids=str)
def test_a_huge_bias_selects_its_key(family, splits, dtype):
    q, k, v = qkv(1, 3, 300)
    mask = np.zeros((3, 300), dtype)
    mask[[0, 1, 2], [0, 150, 299]] = 1e9, 1e15, ml_dtypes.finfo(dtype).max
    assert same_bits(family(q, k, v, mask=mask, num_splits=splits), v[:, [0, 150, 299]])


@pytest.mark.parametrize(
    ("biases", "dtype", "first_weight"),
    [
        ([3000.9, 3000], np.float32, 0.711),
        ([1e5, 7e4], np.float32, 1),
        ([1e5, 7e4], BFLOAT16, 1),
        ([3e38, 1e30 - 5e27], BFLOAT16, 1),
        ([-65500, -65501], np.float32, 0.731),
    ],
    ids=str,
)
def test_preparing_changes_no_bias(family, biases, dtype, first_weight):
    mask, tensors = np.array([biases], dtype), counting_values(1, 2, [1, 0])
    out = family(*tensors, mask=family.prepare_mask(mask))
    assert out[0, 0, 0, 0] == pytest.approx(first_weight, abs=4e-3)
    assert same_bits(out, family(*tensors, mask=mask))


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float32)], ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 200), (70, 1)], ids=str)
def test_a_prepared_mask_gives_the_bits_of_the_raw_one(family, splits, dtype, shape):
    mask = np.where(visible(*shape), 3000 + normal(*shape, dtype=np.float32), -np.inf).astype(dtype)
    tensors, prepared = qkv(1, 70, 200, 2), family.prepare_mask(mask)
    assert prepared.values.dtype == dtype
    assert same_bits(*(family(*tensors, mask=each, num_splits=splits) for each in (mask, prepared)))


@pytest.mark.parametrize("held", ["bool", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("given", ["bool", "float16", "bfloat16", "float32"])
def test_out_takes_the_types_that_its_values_hold(host, held, given):
    prepared, tensors = host.prepare_mask(np.ones((5, 70), held)), qkv(1, 5, 70)
    mask = visible(5, 70) if given == "bool" else normal(5, 70, dtype=np.float32).astype(given)
    if held == "float32" or given in ("bool", held.replace("bool", "float16")):
        assert host.prepare_mask(mask, out=prepared) is prepared
    else:
        with pytest.raises(ptxwheel.ArgumentTypeError, match=f"would round those of a {given} mask"):
            host.prepare_mask(mask, out=prepared)
        mask = np.ones((5, 70), held)
    assert same_bits(host(*tensors, mask=prepared), host(*tensors, mask=mask))


def test_a_mask_that_0_1_0_pickled_still_applies(host):
    prepared = pickle.loads(Path(__file__).with_name("prepared_mask_0.1.0.pickle").read_bytes())
    tensors, mask = qkv(1, 2, 3), np.array([[0.5, 0, -np.inf], [-np.inf, 2, 1]], np.float32)
    assert same_bits(host(*tensors, mask=prepared), host(*tensors, mask=mask))


@raw_and_prepared
def test_ragged_edges_of_a_mask(family, splits, prepared):
    mask = visible(1025, 257)
    mask[256:384] = mask[1024] = False
    mask[1024, -1] = True
    q, k, v = qkv(1, 1025, 257, heads=1)
    out, _ = check(family, q, k, v, mask=mask, prepared=prepared, num_splits=splits)
    assert same_bits(out[0, 1024], v[0, -1])


@raw_and_prepared
def test_hidden_tiles_load_no_keys_or_values(family, splits, prepared):
    q, k, v = qkv(1, 70, 2400)
    mask = np.ones((70, 2400), bool)
    mask[:, 100:2300] = False  # more than the 32 tiles that one look ahead covers
    clean, _ = check(family, q, k, v, mask=mask, prepared=prepared, num_splits=splits)
    k[:, 128:2176] = v[:, 128:2176] = np.nan
    given = family.prepare_mask(mask) if prepared else mask
    assert same_bits(family(q, k, v, mask=given, num_splits=splits), clean)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, np.dtype(np.float32)], ids=str)
def test_clear_tiles_load_no_mask(host, dtype):
    q, k, v = qkv(1, 70, 200)
    prepared = host.prepare_mask(np.zeros((70, 200), dtype))
    out, _ = check(host, q, k, v, mask=np.ones((70, 200), bool), prepared=True)
    prepared.values[:] = np.nan
    assert same_bits(host(q, k, v, mask=prepared), out)


@pytest.mark.parametrize("size", [128, 256, 512])
@pytest.mark.slow
def test_tiles_of_any_width_read_the_right_classes(family, size):
    mask = np.zeros((2, 130, 700), bool)
    for head, row, key in [(0, 0, 63), (0, 64, 64), (1, 129, 319), (1, 63, 320), (0, 100, 699), (1, 1, 479)]:
        mask[head, row, key] = True
    check(family, *qkv(1, 130, 700, 2, 1, size), mask=mask, prepared=True, num_splits=1)


def test_out_refills_a_prepared_mask_with_any_that_fits(attention):
    prepared = attention.prepare_mask(visible(70, 200))
    buffers = prepared.values, prepared.classes
    for shape in [(3, 1, 1, 1000), (1, 1, 20, 65), (1, 1, 70, 200)]:
        mask = visible(*shape)
        assert attention.prepare_mask(mask, out=prepared) is prepared
        q, k, v = qkv(shape[0], shape[2], shape[3])
        assert_right(attention(q, k, v, mask=prepared), None, q, k, v, mask=mask)
    assert prepared.values is buffers[0] and prepared.classes is buffers[1]

    with pytest.raises(ptxwheel.Error, match=r"out has room for .* prepare the largest mask first"):
        attention.prepare_mask(visible(71, 200), out=prepared)
    assert_right(attention(q, k, v, mask=prepared), None, q, k, v, mask=mask)


def test_an_expanded_mask_is_prepared_once(host):
    mask = np.broadcast_to(visible(2, 1, 1, 90), (2, 4, 30, 90))
    assert host.prepare_mask(mask).shape == (2, 1, 1, 90)
    check(host, *qkv(2, 30, 90, 4), mask=mask, prepared=True)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("softcap", [1.0, 50.0])
def test_softcap(family, softcap, dtype):
    check(family, *qkv(1, 70, 200, dtype=dtype), softcap=softcap, scale=0.5, causal=True)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, np.dtype(np.float32)], ids=str)
def test_sinks_join_once_however_the_keys_are_split(family, splits, dtype):
    sinks = np.array([4, -np.inf, 60, -2], dtype)
    check(family, *qkv(2, 6, 400, 4, 2), sinks=sinks, kv_lengths=ints(400, 0), num_splits=splits)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
@pytest.mark.parametrize("causal", [False, True])
def test_alibi(family, splits, shape, causal):
    slopes = abs(normal(*shape, dtype=np.float32)) / 8
    options = {"kv_lengths": ints(300, 77), "causal": causal, "num_splits": splits}
    check(family, *qkv(2, 33, 300, 4, 2), alibi_slopes=slopes, **options)
