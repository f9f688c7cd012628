"""Attention over q8_0, q4_0 and fp8 caches."""

import itertools

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.support.attention_inputs import ints, normal, paged, qkv, same_bits
from tests.support.quantised_caches import FORMATS, FP8, check_quantised, dequantise, quantise, quantised
from tests.support.random_calls import random_call
from tests.support.reference import BFLOAT16, FLOAT16

MIXED = [("q8_0", "q4_0"), ("q4_0", "fp8"), ("q8_0", None), (None, "q4_0"), ("fp8", None)]
DECODE, PREFILL = 2, 40


def check_made_from(attention, q, k, v, kv_format, **options):
    k, v, described = quantised(k, v, kv_format)
    return check_quantised(attention, q, k, v, **described, **options)


@pytest.mark.parametrize("queries", [DECODE, PREFILL])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("kv_format", FORMATS + MIXED, ids=str)
@pytest.mark.slow
def test_formats(sampled, kv_format, dtype, queries):
    check_made_from(
        sampled, *qkv(1, queries, 290, 6, 2, 128, dtype=dtype), kv_format, causal=True, num_splits=1
    )


@pytest.mark.parametrize("size", range(32, 577, 32))
@pytest.mark.slow
def test_every_head_size(sampled, size):
    """An odd number of blocks and of heads puts every other row in the middle of a word."""
    for queries, kv_format in ((DECODE, ("q8_0", "q4_0")), (PREFILL, ("q4_0", "q8_0"))):
        if queries == DECODE or size <= 288 or size >= 544:
            check_made_from(sampled, *qkv(1, queries, 70, 1, 1, size, min(size, 512)), kv_format)


@pytest.mark.parametrize(("size", "v_size"), [(8, 8), (72, 80), (40, 136)])
def test_fp8_heads_that_end_inside_a_block(sampled, size, v_size):
    for queries, kv_format in ((DECODE, "fp8"), (PREFILL, (None, "fp8"))):
        check_made_from(sampled, *qkv(1, queries, 70, 1, 1, size, v_size), kv_format)


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize(("size", "v_size"), [(576, 512), (160, 96)])
@pytest.mark.slow
def test_v_as_a_view_of_k(sampled, kv_format, size, v_size):
    for queries in (DECODE, PREFILL):
        q, k, _ = qkv(1, queries, 140, 2, 1, size, 8)
        width = quantise(k[..., :v_size], kv_format).shape[-1]
        k, _, options = quantised(k, k, kv_format)
        check_quantised(sampled, q, k, k[..., :width], **options)
    assert all(plan.features.v_in_k and not plan.features.strided for plan in sampled.plans)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_random_call(sampled, seed):
    sizes = [(32, 32), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (416, 320)]
    (q, k, v), options = random_call(seed + 100, sizes)
    check_made_from(sampled, q, k, v, [*FORMATS, *FORMATS, *MIXED][seed % 11], **options)


def values_seen_through_v(attention, v, dtype, queries, **options):
    """Each sequence has one key, so its output is that key's value."""
    q = np.zeros((len(v), queries, 1, 32), dtype)
    out = attention(q, np.zeros((len(v), 1, 1, 32), dtype), v[:, None, None], **options)
    return out[:, -1, 0]


@pytest.mark.parametrize("queries", [DECODE, PREFILL])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.slow
def test_every_byte(attention, dtype, queries):
    codes = np.arange(256, dtype=np.uint8)
    out = values_seen_through_v(attention, codes.view(FP8).reshape(2, 128), dtype, queries, v_scale=1.0)
    np.testing.assert_array_equal(out.astype(np.float32).ravel(), codes.view(FP8).astype(np.float32))

    # Scales that are negative, subnormal, or need all their bits. bf16 also holds what fp16 cannot.
    scales = np.float16([-1.001, 6e-8, 3.3e-5, 0.1999, 6e4 if dtype == BFLOAT16 else 500])
    for name, data in (("q8_0", codes.reshape(8, 32)), ("q4_0", codes.reshape(16, 16))):
        blocks = [
            np.hstack([np.tile(scale.reshape(1).view(np.uint8), (len(data), 1)), data]) for scale in scales
        ]
        v = np.stack(blocks).reshape(-1, 4 * blocks[0].shape[1])
        out = values_seen_through_v(attention, v, dtype, queries, kv_format=(None, name))
        exact = dequantise(v, name)
        if (name, dtype, queries) == ("q4_0", BFLOAT16, DECODE):  # an eighth of it is rounded to fp16 first
            np.testing.assert_allclose(out.astype(np.float32), exact, rtol=2**-8 + 2**-11, atol=2**-22)
        else:
            np.testing.assert_array_equal(out.astype(np.float32), exact.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("power", [-60, 0, 60])
def test_bf16_queries_outside_the_range_of_fp16(sampled, kv_format, power):
    q, k, v = qkv(1, DECODE, 70, 4, 1, 128, dtype=BFLOAT16)
    q = (q * np.float32([2.0**power, 0, 2.0 ** (power - 30), 2.0**power])[:, None]).astype(BFLOAT16)
    check_made_from(sampled, q, k, v, kv_format, scale=2.0**-power / 11)


@pytest.mark.parametrize("queries", [DECODE, PREFILL])
@pytest.mark.parametrize("kv_format", FORMATS)
def test_garbage_outside_a_sequence_has_no_effect(sampled, kv_format, queries, splits):
    q, k, v = qkv(3, queries, 200, 2, 1, 96)
    k, v, options = quantised(k, v, kv_format)
    options |= {"kv_lengths": ints(131, 0, 7), "kv_starts": ints(33, 0, 0), "num_splits": splits}
    clean, _ = check_quantised(sampled, q, k, v, **options)
    for cache in (k.view(np.uint8), v.view(np.uint8)):
        cache[0, 131:] = cache[0, :33] = cache[1] = cache[2, 7:] = 0xFF  # NaN, as a scale and as fp8
    assert same_bits(sampled(q, k, v, **options), clean)


def moved_by(array, offset):
    memory = np.empty(array.nbytes + 32, np.uint8)
    start = -memory.ctypes.data % 16 + offset
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    ("size", "arrange", "strided"),
    [
        (96, lambda cache: moved_by(cache, 4), False),
        (96, lambda cache: np.ascontiguousarray(cache.swapaxes(1, 2)).swapaxes(1, 2), False),
        (128, lambda cache: moved_by(cache, 8), False),
        (128, lambda cache: cache[:, ::-1].copy()[:, ::-1], False),
        (96, lambda cache: moved_by(cache, 2), True),
        (96, lambda cache: cache[:, ::-1].copy()[:, ::-1], True),
        (128, lambda cache: moved_by(cache, 1), True),
        (128, np.asfortranarray, True),
    ],
)
@pytest.mark.slow
def test_any_address_and_strides(sampled, size, arrange, strided):
    for queries in (DECODE, PREFILL):
        q, k, v = qkv(1, queries, 45, 3, 3, size)
        k, v, options = quantised(k, v, ("q8_0", "q4_0"))
        check_quantised(sampled, q, arrange(k), arrange(v), **options)
    assert {plan.features.strided for plan in sampled.plans} == {strided}


def test_a_remembered_call_notices_which_tensor_is_misaligned(attention):
    q, k, v = qkv(1, DECODE, 45, 1, 1, 128)
    k, v, options = quantised(k, v, ("q8_0", None))
    for k_offset, v_offset in ((8, 0), (0, 8)):
        check_quantised(attention, q, moved_by(k, k_offset), moved_by(v, v_offset), **options)
    assert [plan.features.strided for plan in attention.plans] == [False, True]


def test_heads_first_and_a_plain_v_with_strides(attention):
    q, k, v = qkv(2, DECODE, 45, 4, 2, 96)
    k, v, options = quantised(k, v, ("q8_0", None))
    out, _ = check_quantised(attention, q, k, np.asfortranarray(v), **options)
    swapped = [np.ascontiguousarray(each.swapaxes(1, 2)) for each in (q, k, v)]
    assert same_bits(attention(*swapped, layout="bhsd", out_layout="bshd", **options), out)


def test_the_forms_of_a_scale(attention):
    q, k, v = qkv(2, DECODE, 45, 4, 2)
    k, v = quantise(k, "fp8", 0.5), quantise(v, "fp8", 0.25)
    out, _ = check_quantised(attention, q, k, v, kv_format="fp8", k_scale=0.5, v_scale=0.25)
    for shape in ((), (1,), (2,), (2, 2)):
        k_scale, v_scale = np.full(shape, 0.5, np.float32), np.full(shape, 0.25, np.float32)
        assert same_bits(attention(q, k, v, k_scale=k_scale, v_scale=v_scale), out)
    as_bytes = attention(q, k.view(np.uint8), v.view(np.uint8), kv_format="fp8", k_scale=0.5, v_scale=0.25)
    assert same_bits(as_bytes, out)
    doubled = attention(q, k, v, k_scale=0.5, v_scale=np.float32([[0.25, 0.25], [0.5, 0.5]]))
    assert same_bits(doubled[0], out[0]) and np.allclose(doubled[1], 2 * out[1], atol=1e-6)


def zeros(width, dtype=np.uint8):
    return np.zeros((1, 5, 2, width), dtype)


@pytest.mark.parametrize(
    ("k", "v", "options", "error", "message"),
    [
        (zeros(68), zeros(68), {"kv_format": "q5_1"}, ArgumentError, "kv_format must be .* not 'q5_1'"),
        (zeros(68), zeros(68), {"kv_format": ["q8_0"] * 3}, ArgumentError, "kv_format must be"),
        (zeros(68), zeros(68), {"kv_format": {}}, ArgumentError, "kv_format must be"),
        (zeros(68), zeros(68), {}, ArgumentTypeError, "k is uint8: .*kv_format="),
        (zeros(36), zeros(68), {"kv_format": "q8_0"}, ArgumentError, "k has 36 bytes .* q8_0 takes 68"),
        (
            zeros(68),
            zeros(64),
            {"kv_format": "q8_0"},
            ArgumentError,
            "v has 64 bytes .* 32 values in 34 bytes",
        ),
        (
            zeros(68),
            zeros(64, FLOAT16),
            {"kv_format": "q8_0"},
            ArgumentTypeError,
            "v is float16, but kv_format",
        ),
        (zeros(64, FP8), zeros(64, FP8), {"k_scale": 1.0}, ArgumentError, "V is fp8 .* pass v_scale="),
        (zeros(64, FP8), zeros(64, FLOAT16), {}, ArgumentError, "K is fp8 .* pass k_scale="),
        (
            zeros(64, FLOAT16),
            zeros(64, FLOAT16),
            {"k_scale": 2.0},
            ArgumentError,
            "k_scale is for an fp8 cache",
        ),
        (
            zeros(68),
            zeros(68),
            {"kv_format": "q8_0", "v_scale": np.ones(2, "f")},
            ArgumentError,
            "v_scale is for",
        ),
        (
            zeros(64, FP8),
            zeros(64, FLOAT16),
            {"k_scale": np.ones(3, "f")},
            ArgumentError,
            "k_scale has shape",
        ),
        (
            zeros(64, FP8),
            zeros(64, FLOAT16),
            {"k_scale": np.ones(2)},
            ArgumentTypeError,
            "k_scale is float64",
        ),
        (
            zeros(64, FP8),
            zeros(64, FLOAT16),
            {"k_scale": [1.0]},
            ArgumentTypeError,
            "k_scale must be a number",
        ),
        (zeros(64, FP8), zeros(64, FLOAT16), {"k_scale": np.inf}, ArgumentError, "k_scale must be finite"),
        (zeros(68), zeros(68), {"kv_format": "q8_0", "dropout": 0.1, "seed": 0}, UnsupportedError, "dropout"),
    ],
)
def test_refusals(host, counts, k, v, options, error, message):
    with pytest.raises(error, match=message):
        host(normal(1, 1, 2, 64), k, v, **options)
    assert counts.launches == 0


def test_a_remembered_call_is_still_checked(host):
    q = normal(1, 1, 2, 64)
    host(q, zeros(68), zeros(68), kv_format="q8_0")
    with pytest.raises(ArgumentError, match="k has 36 bytes"):
        host(q, zeros(36), zeros(68), kv_format="q8_0")
    host(q, zeros(64, FP8), zeros(64, FP8), k_scale=1.0, v_scale=1.0)
    with pytest.raises(ArgumentError, match="pass k_scale="):
        host(q, zeros(64, FP8), zeros(64, FP8), v_scale=1.0)
    with pytest.raises(ArgumentError, match=r"q's head size is 72, .* multiple of 32"):
        host(normal(1, 1, 2, 72), zeros(68), zeros(68), kv_format="q8_0")


@pytest.mark.parametrize(
    ("queries", "size", "slots"),
    [*itertools.product([DECODE], (96, 288), (2, 3, 4)), (PREFILL, 96, 1), (PREFILL, 96, 2)],
)
@pytest.mark.slow
def test_every_depth_of_the_ring(hopper, slots, queries, size):
    """Rows are skewed, pages scattered and tiles skipped, so each slot must remember its own."""
    hopper.override(slots=slots, splits=1)
    q, k, v = qkv(1, queries, 700, 1, 1, size)
    mask = np.arange(700) // 140 != 2
    check_made_from(hopper, q, k, v, ("q4_0", "q8_0"), mask=mask, prepared=True)
    k, v, table = paged(k, v, 7)
    check_made_from(hopper, q, k, v, "q8_0", block_table=table, kv_lengths=ints(690))
    assert {plan.tile.slots for plan in hopper.plans} == {slots}
