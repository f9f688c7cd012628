"""Appending to a cache, and rotary embedding."""

import numpy as np
import pytest

import ptxwheel
from tests.support.attention_inputs import ints, normal, paged, qkv, same_bits
from tests.support.reference import BFLOAT16, FLOAT16


def rotated(tensor, positions, cos, sin, interleaved):
    pairs = cos.shape[1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    result = tensor.astype(np.float64)
    turn = (cos.astype(np.float64) + 1j * sin.astype(np.float64))[positions][:, :, None]
    turned = (result[..., first] + 1j * result[..., second]) * turn
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("in_sequence", [False, True])
def test_rotary(attention, dtype, interleaved, in_sequence):
    q, k, v = qkv(2, 3, 3, 4, 2, 320, 64, dtype)
    k_cache, v_cache = np.zeros((2, 20, 2, 320), dtype), np.zeros((2, 20, 2, 64), dtype)
    angles = normal(20, 144, dtype=np.float32)
    cos, sin, lengths = np.cos(angles), np.sin(angles), ints(5, 17)
    options = {"rotary_interleaved": interleaved, "rotate_q_in_sequence": in_sequence}
    new_q, new_lengths = attention.append(
        k_cache, v_cache, k, v, lengths, q=q, rotary_cos=cos, rotary_sin=sin, **options
    )

    assert new_lengths.tolist() == [8, 20] and lengths.tolist() == [5, 17]
    positions = lengths[:, None] + np.arange(3)
    places = np.arange(2)[:, None], positions
    q_positions = positions if in_sequence else positions[:, :1]
    for actual, source, at in ((k_cache[places], k, positions), (new_q, q, q_positions)):
        expected = rotated(source, at, cos, sin, interleaved)
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=2**-8, atol=1e-6)
    assert same_bits(v_cache[places], v)
    k_cache[places] = v_cache[places] = 0
    assert not k_cache.astype(np.float32).any() and not v_cache.astype(np.float32).any()


def test_appending_across_pages(attention):
    q, k, v = qkv(2, 9, 40)
    *full, table = paged(k, v, 8)
    lengths = ints(3, 31)
    new = np.arange(2)[:, None], lengths[:, None] + np.arange(9)
    new_k, new_v = k[new], v[new]
    k[new] = v[new] = 0
    *caches, _ = paged(k, v, 8)
    same_q, _ = attention.append(*caches, new_k, new_v, lengths, q=q, block_table=table)
    assert same_q is q and all(map(same_bits, caches, full))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": normal(2, 1, 3, 64)}, r"k has shape \[2, 1, 3, 64\] and must be .*heads = 2"),
        ({"v": normal(2, 1, 2, 64, dtype=BFLOAT16)}, "v is bfloat16 and must be float16, like k_cache"),
        ({"kv_lengths": np.zeros(2, np.int64)}, "kv_lengths is int64 and must be int32"),
        ({"kv_lengths": None}, "kv_lengths must be a GPU array"),
        ({"rotary_cos": normal(8, 8), "rotary_sin": normal(8, 8)}, "each of the cache's 9 positions"),
        ({"rotary_cos": normal(9, 8)}, "pass both or neither"),
        ({"rotary_cos": normal(9, 40), "rotary_sin": normal(9, 40)}, "at most 32 columns"),
    ],
)
def test_bad_arguments_are_refused_before_a_launch(host, counts, change, message):
    _, k_cache, v_cache = qkv(2, 1, 9)
    given = {"k": normal(2, 1, 2, 64), "v": normal(2, 1, 2, 64), "kv_lengths": ints(0, 1), **change}
    with pytest.raises(ptxwheel.Error, match=message):
        host.append(k_cache, v_cache, **given)
    assert not counts.launches


@pytest.mark.parametrize("sharing", [{"block_table": ints([1], [1])}, {"kv_batch_index": ints(1, 1)}])
def test_the_cpu_device_reports_two_sequences_that_write_to_one_position(host, sharing):
    (_, k, v), caches = qkv(2, 1, 1), np.zeros((2, 2, 16, 2, 64), FLOAT16)
    assert host.append(*caches, k, v, ints(3, 4), **sharing)[1].tolist() == [4, 5]
    with pytest.raises(ptxwheel.KernelFault, match="k_cache") as caught:
        host.append(*caches, k, v, ints(3, 3), **sharing)
    assert caught.value.kind == "race"
