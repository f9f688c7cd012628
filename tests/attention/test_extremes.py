"""Scores, biases and sinks at the ends of fp32, and NaN where it must not matter."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.attention_inputs import ints, qkv, same_bits
from tests.support.philox import dropout_factors
from tests.support.quantised_caches import FORMATS, quantise
from tests.support.reference import BFLOAT16, FLOAT16, check

FLOAT32 = np.dtype(np.float32)
LARGEST = np.finfo(np.float32).max


def equal_scores(value=0.0, dtype=FLOAT16):
    """Each of 200 keys scores 8 * value**2, and the last 72 have a V of 1. So the output is 0.36."""
    q, k, v = (np.full((1, length, 1, 64), value, dtype) for length in (1, 200, 200))
    v[0] = (np.arange(200) >= 128)[:, None, None]
    return q, k, v


@pytest.mark.parametrize("bias", [1e9, 1e20, LARGEST, -6e4])
def test_a_bias_on_every_key_changes_nothing(family, splits, bias):
    out = family(*equal_scores(), mask=np.full(200, bias, FLOAT32), num_splits=splits)
    assert (out == FLOAT16.type(0.36)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("value", "dtype"), [(2000, FLOAT16), (60000, FLOAT16), (3 * 2.0**58, BFLOAT16)])
def test_scores_of_any_size(family, splits, value, dtype, sign):
    q, k, v = equal_scores(value, dtype)
    out, lse = family(q if sign > 0 else -q, k, v, num_splits=splits, return_lse=True)
    assert (out == dtype.type(0.36)).all()
    assert lse.item() == pytest.approx(sign * 8 * value**2 + np.log(200), rel=1e-6)


def test_a_row_may_pass_from_ordinary_scores_to_huge_ones(family, splits):
    q, k, v = qkv(1, 20, 400, dtype=BFLOAT16)
    growth = np.geomspace(1, 1e12, 400)[:, None, None]
    k = (k.astype(np.float32) * growth).astype(BFLOAT16)
    # The rows see very different largest scores, and the last sees few keys that matter.
    check(family, q, k, v, mask=np.arange(400) < 20 * np.arange(1, 21)[:, None], num_splits=splits)


@pytest.mark.parametrize("kind", ["bool", "float16", "float32", "prepared"])
def test_nan_in_a_query_or_key_that_the_mask_hides(family, splits, kind):
    q, k, v = qkv(1, 3, 2, heads=1)
    q[0, 0] = q[0, 2] = k[0, 0] = np.nan
    mask = np.array([[False, False], [False, True], [False, True]])
    if kind != "bool":
        mask = family.prepare_mask(mask) if kind == "prepared" else np.where(mask, 0, -np.inf).astype(kind)
    out, lse = family(q, k, v, mask=mask, num_splits=splits, return_lse=True)
    assert not out[0, 0].any() and np.isneginf(lse[0, 0, 0])
    np.testing.assert_allclose(out[0, 1], v[0, 1], rtol=1e-3)
    assert np.isnan(out[0, 2]).all() and np.isnan(lse[0, 0, 2]), "a NaN that is visible must show"


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_sinks_of_any_size(family, splits, dtype):
    largest = ml_dtypes.finfo(dtype).max
    sinks = np.array([largest, np.inf, -largest], dtype)
    q, k, v = qkv(2, 2, 300, heads=3)
    options = {"kv_lengths": ints(300, 0), "num_splits": splits}
    out, lse = family(q, k, v, sinks=sinks, return_lse=True, **options)
    assert not out[:, :, :2].any() and not out[1].any()
    assert same_bits(out[:, :, 2], family(q, k, v, **options)[:, :, 2])
    assert (sinks.astype(FLOAT32) == lse[1].T).all() and (sinks[:2].astype(FLOAT32) == lse[0, :2].T).all()


def test_a_huge_sink_is_weighed_against_equally_huge_scores(family, splits):
    out = family(*equal_scores(2048), sinks=np.array([8 * 2048**2], FLOAT32), num_splits=splits)
    assert (out == FLOAT16.type(72 / 201)).all()


def long_tail(keys, dtype=FLOAT16, size=64):
    """The first key scores 18 and has a V of 0. The others score 0 and have a V of 1."""
    q, k, v = (np.zeros((1, length, 1, size), dtype) for length in (1, keys, keys))
    q[..., 0], k[0, 0, 0, 0], v[0, 1:] = 9, 2, 1
    return q, k, v


def test_many_small_weights_add_up(family):
    out, lse = family(*long_tail(100_000), scale=1.0, num_splits=1, return_lse=True)
    tail = 99_999 * np.exp(-18)
    np.testing.assert_allclose(out, tail / (1 + tail), rtol=2e-3)
    assert lse.item() == pytest.approx(18 + np.log1p(tail), abs=1e-4)


@pytest.mark.ptx_only
def test_small_weights_survive_dropout(attention):
    out = attention(*long_tail(8000), scale=1.0, num_splits=1, dropout=0.5, seed=1)
    kept = dropout_factors(0.5, 1, 0, 1, 1, 8000)[0, 0, 1:].sum()
    np.testing.assert_allclose(out, kept * np.exp(-18), rtol=2e-3)


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize(
    ("dtype", "size", "queries"), [(FLOAT16, 64, 1), (BFLOAT16, 64, 1), (BFLOAT16, 512, 1), (FLOAT16, 64, 40)]
)
@pytest.mark.slow
def test_small_weights_add_up_over_a_quantised_cache(sampled, kv_format, dtype, size, queries):
    q, k, v = long_tail(4000, dtype, size)
    options = {"kv_format": (None, kv_format), "v_scale": 1.0 if kv_format == "fp8" else None}
    out = sampled(q.repeat(queries, 1), k, quantise(v, kv_format), scale=1.0, num_splits=1, **options)
    np.testing.assert_allclose(out.astype(FLOAT32), 3999 * np.exp(-18), rtol=0.01)


def test_weights_just_short_of_raising_the_maximum_do_not_overflow(family):
    q, k, v = qkv(1, 64, 300, heads=1)
    q[...] = k[...] = 0
    q[0, :, 0, 0], k[0, 290, 0, 0] = np.linspace(2.5, 3, 64), 1
    check(family, q, k, v, scale=1.0, num_splits=1)
