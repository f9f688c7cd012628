"""Gradients on each target, one option at a time."""

import numpy as np
import pytest

from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.gradient_reference import assert_right_gradients, check_backward, reference_gradients
from tests.support.machines import CPU_TARGETS, MATRIX, load_attention, on_machine
from tests.support.reference import BFLOAT16, FLOAT16

pytestmark = pytest.mark.ptx_only

DOCUMENTS = np.arange(150)[:, None] // 70 == np.arange(150) // 70
OPTIONS = {
    "causal": {"causal": True},
    "window": {"window": (30, 5)},
    "softcap": {"softcap": 1.0},
    "alibi": {"alibi_slopes": np.float32([0.02, 0.3])},
    "sinks and d_lse": {"sinks": normal(2, dtype=BFLOAT16), "d_lse": normal(1, 2, 150, dtype=np.float32)},
    "boolean mask": {"mask": DOCUMENTS},
    "prepared mask": {"mask": np.where(DOCUMENTS, normal(2, 150, 150), -np.inf), "prepared": True},
    "prepared fp32 mask": {
        "mask": np.where(DOCUMENTS, 300 + normal(2, 150, 150, dtype=np.float32), -np.inf),
        "prepared": True,
    },
    "dropout": {"dropout": 0.25, "seed": np.int64([-3])},
    "everything dropped": {"dropout": 1.0, "seed": 1, "d_lse": normal(1, 2, 150, dtype=np.float32)},
    "zero scale": {"scale": 0.0},
    "negative scale": {"scale": -0.1},
}


@pytest.fixture(
    params=[on_machine("cpu", each) for each in CPU_TARGETS] + [on_machine("gpu", each) for each in MATRIX]
)
def attention(request, monkeypatch):
    """On 9.0a even the smallest calls run on wgmma. Its mma.sync kernel has the same PTX as that of 8.0."""
    fattn = load_attention(monkeypatch, *request.param)
    if request.param[1] == "9.0a":
        fattn.override(family="wgmma")
    return fattn


def is_zero(array):
    return not array.astype(np.float32).any()


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow
def test_one_option(attention, name):
    check_backward(attention, *qkv(1, 150, 150, 2, 1), **OPTIONS[name])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.slow
def test_head_sizes(attention, dtype):
    for size, v_size in [
        (8, 8),
        (72, 64),
        (128, 128),
        (192, 128),
        (64, 200),
        (256, 256),
        (264, 8),
        (512, 512),
    ]:
        check_backward(attention, *qkv(1, 35, 70, 2, 1, size, v_size, dtype), causal=True)


@pytest.mark.slow
def test_every_option_at_head_size_512(attention):
    q, k, v = (each[0] for each in qkv(1, 40, 75, 2, 1, 512))
    options = {"window": (30, 2), "softcap": 2.0, "alibi_slopes": np.float32([0.02, 0.3])}
    options |= {"cu_seqlens_q": ints(0, 9, 40), "cu_seqlens_k": ints(0, 40, 75), "sinks": np.float32([0, 1])}
    check_backward(attention, q, k, v, mask=DOCUMENTS[50:90, :75], deterministic=True, **options)


@pytest.mark.parametrize("sinks", [None, np.float32([0.5, -np.inf])], ids=["plain", "sinks"])
def test_a_row_that_sees_nothing_has_no_gradient(attention, sinks):
    q, k, v = qkv(1, 90, 40)
    mask = np.ones((90, 40), bool)
    mask[70], mask[:, 7] = False, False
    options = {"mask": mask, "causal": True} | ({} if sinks is None else {"sinks": sinks})
    dq, dk, dv, *_ = check_backward(attention, q, k, v, **options)
    assert is_zero(dq[0, :50]) and is_zero(dq[0, 70]) and is_zero(dk[0, 7]) and is_zero(dv[0, 7])

    # Merging results over disjoint keys gives such a row NaN for the gradient of its log-sum-exp.
    out, lse = attention(q, k, v, return_lse=True, **options)
    d_out, d_lse = normal(*out.shape), np.where(np.isneginf(lse), np.nan, 0).astype(np.float32)
    gradients = attention.backward(d_out, q, k, v, out, lse, d_lse=d_lse, **options)
    assert_right_gradients(gradients, d_out, q, k, v, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_keys_outside_a_sequence_have_no_effect_and_no_gradient(attention, deterministic):
    q, k, v = qkv(3, 20, 290, 2, 1)
    starts, lengths = ints(0, 131, 9), ints(290, 170, 0)
    outside = (np.arange(290) < starts[:, None]) | (np.arange(290) >= lengths[:, None])
    k[outside] = v[outside] = np.nan
    _, dk, dv = check_backward(
        attention, q, k, v, kv_starts=starts, kv_lengths=lengths, deterministic=deterministic
    )
    assert is_zero(dk[outside]) and is_zero(dv[outside])


@pytest.mark.parametrize("deterministic", [False, True])
def test_packed_tokens_outside_all_sequences(attention, deterministic):
    q, k, v = (each[0] for each in qkv(1, 170, 200, 3, 1))
    sinks, d_out = normal(3, dtype=np.float32), normal(170, 3, 64)
    for rows, first, end in ((q, 5, 160), (d_out, 5, 160), (k, 3, 190), (v, 3, 190)):
        rows[:first] = rows[end:] = np.nan
    ends = {"cu_seqlens_q": ints(5, 6, 6, 140, 160), "cu_seqlens_k": ints(3, 40, 50, 190, 190)}
    dq, dk, dv, _ = check_backward(
        attention, q, k, v, d_out=d_out, sinks=sinks, causal=True, deterministic=deterministic, **ends
    )
    assert all(map(is_zero, (dq[:5], dq[140:], dk[:3], dk[40:50], dk[190:], dv[:3], dv[40:50], dv[190:])))


@pytest.mark.parametrize("mask", [None, np.arange(520)[:, None] // 64 % 3 > 0], ids=["causal", "masked"])
def test_few_keys_split_the_rows(attention, mask):
    q, k, v = (each[0] for each in qkv(1, 520, 30, 4, 1))
    ends = {"cu_seqlens_q": ints(0, 520), "cu_seqlens_k": ints(2, 27)}
    check_backward(attention, q, k, v, window=(-1, 400), mask=mask, **ends)


def test_any_strides(attention):
    q, k, v = (each[:, ::-1, :, 1::2] for each in qkv(2, 40, 70, 4, 2, 80))
    out, lse = attention(q, k, v, return_lse=True)
    out, lse = np.asfortranarray(out), np.asfortranarray(lse)
    d_out, d_lse = np.broadcast_to(np.float16(1), out.shape), np.broadcast_to(np.float32(0.5), lse.shape)
    gradients = attention.backward(d_out, q, k, v, out, lse, d_lse=d_lse)
    assert_right_gradients(gradients, d_out, q, k, v, d_lse=d_lse)
    assert all(each.flags.c_contiguous for each in gradients)


@pytest.mark.parametrize(("layout", "out_layout"), [("bhsd", None), ("bhsd", "bshd"), ("bshd", "bhsd")])
def test_heads_first(attention, layout, out_layout):
    def arranged(array, name):
        return np.ascontiguousarray(array.swapaxes(1, 2)) if name == "bhsd" else array

    tensors, d_out = qkv(2, 20, 30, 4, 2), normal(2, 20, 4, 64)
    given, layouts = (
        [arranged(each, layout) for each in tensors],
        {"layout": layout, "out_layout": out_layout},
    )
    out, lse = attention(*given, return_lse=True, **layouts)
    gradients = attention.backward(arranged(d_out, out_layout or layout), *given, out, lse, **layouts)
    assert_right_gradients([arranged(each, layout) for each in gradients], d_out, *tensors)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(attention, batch, queries, keys):
    gradients = check_backward(attention, *qkv(batch, queries, keys), sinks=np.float32([1, 2]))
    assert all(map(is_zero, gradients))


@pytest.mark.parametrize(("dtype", "size"), [(FLOAT16, 2000), (BFLOAT16, 16000)], ids=["fp16", "bf16"])
def test_a_large_bias_on_every_key_changes_nothing(attention, dtype, size):
    q, k, v = qkv(1, 30, 50, dtype=dtype)
    d_out, bias = normal(*q.shape, dtype=dtype), np.float32([[-size], [size]] * 15)
    gradients = attention.backward(d_out, q, k, v, *attention(q, k, v, mask=bias, return_lse=True), mask=bias)
    assert_right_gradients(gradients, d_out, q, k, v)


def assert_near_exact(attention, q, k, v, within, **options):
    """Plain attention in q's type fails on these inputs, so the bound is a part of each gradient's size."""
    out, lse = attention(q, k, v, return_lse=True, **options)
    d_out = normal(*out.shape, dtype=q.dtype, seed=4)
    gradients = attention.backward(d_out, q, k, v, out, lse, return_d_sinks="sinks" in options, **options)
    *exact, d_sinks = reference_gradients(d_out, q, k, v, **options)
    for actual, right in zip(gradients, [*exact, d_sinks.sum(1)], strict=False):
        assert abs(actual.astype(np.float64) - right).max() <= within * abs(right).max() + 1e-7
    return gradients


@pytest.mark.parametrize(("value", "dtype"), [(129, FLOAT16), (129, BFLOAT16), (2048, FLOAT16)], ids=str)
def test_equal_huge_scores_have_the_gradients_of_equal_weights(attention, value, dtype):
    q, k, v = qkv(1, 30, 50, 2, 1, dtype=dtype)
    q[...], k[...] = value, value
    sinks, d_out = np.float32([0, 8 * value**2]), normal(*q.shape, dtype=dtype)
    out, lse = attention(q, k, v, sinks=sinks, return_lse=True)
    gradients = attention.backward(d_out, q, k, v, out, lse, sinks=sinks, return_d_sinks=True)
    dq, dk, dv, d_sinks = reference_gradients(d_out, q, k, v, sinks=sinks)
    eps = 2**-10 if dtype == FLOAT16 else 2**-7
    # dq's terms are as large as dk's, and cancel.
    sizes = [abs(each).max() for each in (dk, dk, dv, d_sinks)]
    for actual, right, size in zip(gradients, (dq, dk, dv, d_sinks.sum(1)), sizes, strict=True):
        np.testing.assert_allclose(actual.astype(np.float64), right, rtol=0, atol=2 * eps * size)


@pytest.mark.parametrize(("size", "dtype"), [(16000, FLOAT16), (1e18, BFLOAT16)], ids=["fp16", "bf16"])
def test_one_huge_query_among_eight(attention, size, dtype):
    q, k, v = qkv(1, 8, 150, dtype=dtype)
    q[0, 3] = (q[0, 3].astype(np.float32) * size).astype(dtype)
    assert_near_exact(attention, q, k, v, 0.02 if dtype == BFLOAT16 else 0.003)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 1e5},
        {"scale": 1e30, "window": (20, 3)},
        {"scale": 1e5, "causal": True, "dropout": 0.5, "seed": 3},
        {"mask": np.float32([3e38] + [0, 1e20, -6e4, -np.inf, 0] * 30)},
    ],
    ids=["large scale", "huge scale", "dropout", "biases"],
)
def test_a_key_that_takes_all_the_weight_gives_q_and_k_no_gradient(attention, options):
    dq, dk, _ = assert_near_exact(attention, *qkv(1, 150, 151, 2, 1), 0.002, **options)
    assert is_zero(dq) and is_zero(dk)


def test_a_shard_of_huge_scores_takes_the_weights_from_the_log_sum_exp_of_all(attention):
    q, k, v = qkv(1, 30, 50)
    results = attention(q, k, v, scale=1e5, return_lse=True)
    _, _, dv = attention.backward(q, q, k, v, *results, scale=1e5)
    for shard in (slice(20), slice(20, 50)):
        _, _, own = attention.backward(q, q, k[:, shard], v[:, shard], *results, scale=1e5)
        np.testing.assert_allclose(own, dv[:, shard], atol=1e-3)


@pytest.mark.parametrize("window", [None, (20, 0)], ids=["all", "window"])
def test_scores_far_below_zero(attention, window):
    q, k, v = qkv(1, 181, 181, 1)
    q[..., 0], k[..., 0] = 40, -40
    assert_near_exact(attention, q, k, v, 0.02, window=window)


@pytest.mark.parametrize("size", [2.0**-10, 1, 1024])
def test_small_weights_and_their_gradients_do_not_underflow(attention, size):
    """One key scores 18 and has a V of 0, so each of the others has a weight of 2^-26."""
    q, k, v = (np.zeros((1, length, 1, 64), FLOAT16) for length in (16, 2000, 2000))
    q[..., 0], k[0, 0, 0, 0], k[0, 1:, 0, 1], v[0, 1:] = 12, 12, 4096, 1
    d_out = np.full_like(q, size)
    gradients = attention.backward(d_out, q, k, v, *attention(q, k, v, return_lse=True))
    for actual, right in zip(gradients, reference_gradients(d_out, q, k, v), strict=False):
        np.testing.assert_allclose(actual.astype(np.float64), right, rtol=0.02, atol=2**-24)


def test_a_sequence_s_gradients_do_not_depend_on_the_sizes_in_another(attention):
    q, k, v = qkv(2, 40, 70)
    d_out = normal(*q.shape) * np.float16(2**-8)
    options = {"kv_lengths": ints(60, 70), "deterministic": True}
    first = check_backward(attention, q, k, v, d_out=d_out, **options)
    d_out[1], v[1], v[0, 60:] = d_out[1] * 1000, v[1] * 100, 60000
    second = check_backward(attention, q, k, v, d_out=d_out, **options)
    assert all(same_bits(a[0], b[0]) for a, b in zip(first, second, strict=True))


def test_huge_sinks(attention):
    check_backward(attention, *qkv(1, 30, 50), sinks=np.float32([3e38, -3e38]))


def test_deterministic_calls_repeat(attention):
    q, k, v = qkv(1, 130, 520, 2, 1)
    options = {"sinks": np.float32([0, 1]), "deterministic": True}
    first, second = (check_backward(attention, q, k, v, **options) for _ in range(2))
    assert all(map(same_bits, first, second))
