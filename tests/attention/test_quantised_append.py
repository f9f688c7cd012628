"""`append` writes the same bytes as the gguf package and ml_dtypes."""

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError
from ptxwheel.hardware import is_vulkan
from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.quantised_caches import FORMATS, FP8, check_quantised, quantise, quantised
from tests.support.reference import BFLOAT16, FLOAT16


def appended(attention, rows, name, scale=None):
    """The bytes that rows of [tokens, size] become."""
    new = rows[None, :, None]
    k_cache, v_cache = (np.zeros_like(quantise(new, name)) for _ in range(2))
    attention.append(k_cache, v_cache, new, new, ints(0), kv_format=name, k_scale=scale, v_scale=scale)
    assert same_bits(k_cache, v_cache)
    return k_cache[0, :, 0]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_blocks_match_gguf(attention, name, dtype):
    random = np.random.default_rng(0)
    # Vulkan may flush fp32's subnormal numbers, which changes only levels whose scale is stored as 0.
    lowest = -100 if is_vulkan(attention.device) else -135
    exponents = random.integers(*((-26, 13) if dtype == FLOAT16 else (lowest, 100)), (300, 1))
    ties = random.integers(-254, 255, (100, 32)) / 2
    ties[:, 5] = 127 if name == "q8_0" else 128
    ties[50:, 20] = -ties[50:, 5]  # the first of two extremes decides q4_0's sign
    special = [np.zeros(32), -np.zeros(32), np.full(32, 65472), -np.arange(32)]
    rows = np.vstack([random.standard_normal((300, 32)) * 2.0**exponents, ties, special]).astype(dtype)
    rows = rows.reshape(-1, 128)
    ours, theirs = (each.reshape(404, -1) for each in (appended(attention, rows, name), quantise(rows, name)))
    overflows = np.isinf(theirs.view(FLOAT16)[:, 0])
    assert same_bits(ours[~overflows], theirs[~overflows])
    assert np.isnan(ours.view(FLOAT16)[overflows, 0]).all()


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_16_bit_value_as_fp8(sampled, dtype):
    rows = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 512)
    for scale in (1.0, 0.37):
        ours, theirs = appended(sampled, rows, "fp8", scale), quantise(rows, "fp8", scale)
        is_nan = np.isnan(theirs.astype(np.float32))
        assert same_bits(ours[~is_nan], theirs[~is_nan]) and np.isnan(ours[is_nan].astype(np.float32)).all()


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("kv_format", [*FORMATS, ("q4_0", None), (None, "fp8")], ids=str)
@pytest.mark.slow
def test_it_quantises_what_a_16_bit_cache_would_hold(sampled, kv_format, interleaved):
    q, k, v = qkv(2, 5, 5, 6, 3, 160, 96)
    angles = normal(8, 24, dtype=np.float32)
    table, lengths = ints(3, 0, 1, 2).reshape(2, 2), ints(1, 3)
    options = {"q": q, "rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles), "block_table": table}
    options["rotary_interleaved"] = interleaved
    plain = normal(5, 4, 3, 160), normal(5, 4, 3, 96)
    *caches, described = quantised(*plain, kv_format)

    plain_q, _ = sampled.append(*plain, k, v, lengths, **options)
    rotated, new_lengths = sampled.append(*caches, k, v, lengths, **options, **described)
    assert same_bits(rotated, plain_q) and new_lengths.tolist() == [6, 8]
    for cache, expected in zip(caches, quantised(*plain, kv_format), strict=False):
        assert same_bits(cache, expected)
    check_quantised(sampled, rotated, *caches, block_table=table, kv_lengths=new_lengths, **described)


@pytest.mark.parametrize("kv_format", ["q8_0", ("fp8", "q4_0")], ids=str)
def test_caches_with_any_strides(attention, kv_format):
    _, k, v = qkv(2, 1, 3, 2, 2, 64)
    *expected, described = quantised(k, v, kv_format)
    caches = [np.zeros(each.shape, each.dtype, order="F") for each in expected]
    attention.append(*caches, k, v, ints(0, 0), **described)
    assert all(map(same_bits, caches, expected))


@pytest.mark.parametrize(
    ("width", "dtype", "size", "options", "error", "message"),
    [
        (64, np.uint8, 64, {"kv_format": "q8_0"}, ArgumentError, "k_cache has 64 bytes .* takes 68"),
        (68, np.uint8, 64, {"kv_format": "q2_k"}, ArgumentError, "kv_format must be"),
        (68, np.uint8, 64, {}, ArgumentTypeError, "k_cache is uint8: .*kv_format="),
        (68, np.uint8, 72, {"kv_format": "q8_0"}, ArgumentError, "k's head size is 72"),
        (64, FP8, 64, {"k_scale": 1.0}, ArgumentError, "pass v_scale="),
        (64, FP8, 32, {"k_scale": 1.0, "v_scale": 1.0}, ArgumentError, "k has shape .* head size = 64"),
        (64, FLOAT16, 64, {"k_scale": 1.0}, ArgumentError, "k_scale is for an fp8 cache"),
    ],
)
def test_refusals(host, counts, width, dtype, size, options, error, message):
    new, cache = normal(1, 1, 2, size), np.zeros((1, 4, 2, width), dtype)
    with pytest.raises(error, match=message):
        host.append(cache, cache.copy(), new, new, ints(0), **options)
    assert counts.launches == 0


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("side", ["k", "v"])
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_a_value_too_large_for_a_blocks_scale_gives_no_plausible_number(family, name, side, softcap):
    """With an infinite scale a score could be -inf, and the key would vanish. Its true score is small."""
    q, k, v = qkv(3, 1, 5, 1, 1, 32, dtype=BFLOAT16)
    q[:2], (k if side == "k" else v)[:2, 2] = 2.0**-30, np.reshape([-(2.0**24), 2.0**24], (2, 1, 1))
    caches = [np.zeros_like(quantise(each, name)) for each in (k, v)]
    family.append(*caches, k, v, ints(0, 0, 0), kv_format=name)
    out = family(q, *caches, kv_format=name, softcap=softcap)
    assert not np.isfinite(out[:2].astype(np.float32)).any()
    alone = family(q[2:], caches[0][2:], caches[1][2:], kv_format=name, softcap=softcap)
    assert same_bits(out[2:], alone) and np.isfinite(alone.astype(np.float32)).all()


@pytest.mark.parametrize(("name", "largest"), [("q8_0", 253 * 2**15), ("q4_0", 255 * 2**11)])
def test_the_largest_value_that_a_blocks_scale_holds(family, name, largest):
    q, k, v = qkv(1, 1, 5, 1, 1, 32, dtype=BFLOAT16)
    k[0, 2, 0, 0] = v[0, 3, 0, 1] = largest
    q[..., 0] = 2 / largest
    caches = [np.zeros_like(quantise(each, name)) for each in (k, v)]
    family.append(*caches, k, v, ints(0), kv_format=name)
    out, _ = check_quantised(family, q, *caches, kv_format=name)
    assert np.isfinite(out.astype(np.float32)).all()


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_the_largest_fp16_value_stays_finite(family, name):
    q, k, v = (np.zeros((1, length, 1, 32), FLOAT16) for length in (1, 2, 2))
    q[..., 0], k[0, 0, 0, 0], v[0, 0] = 2**-14, -65504, 65504
    caches = [np.zeros_like(quantise(each, name)) for each in (k, v)]
    family.append(*caches, k, v, ints(0), kv_format=name)
    out = family(q, *caches, kv_format=name, scale=0.25)
    assert out.astype(np.float32) / 65504 == pytest.approx(0.269, abs=2e-3)


def test_fp8_saturates_at_448_times_its_scale(attention):
    q, k, v = qkv(1, 1, 1, 1, 1, 32, dtype=BFLOAT16)
    v[..., :2] = 1e9, -300
    caches, scales = [np.zeros(k.shape, FP8) for _ in "kv"], {"k_scale": 1.0, "v_scale": 0.5}
    attention.append(*caches, k, v, ints(0), **scales)
    assert attention(q, *caches, **scales)[0, 0, 0, :2].tolist() == [224, -224]
