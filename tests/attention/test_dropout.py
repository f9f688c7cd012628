"""Dropout in the forward pass: one pattern, whatever the tile, the splits or the layout."""

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.support.attention_inputs import boundaries, ints, normal, packed, paged, qkv, same_bits
from tests.support.philox import dropout_factors, philox
from tests.support.reference import BFLOAT16, FLOAT16, check

pytestmark = pytest.mark.ptx_only


def test_the_generator_is_philox():
    """The known answers that its authors publish with Random123."""
    assert [int(each) for each in philox((0, 0, 0, 0), (0, 0), 7)] == [
        0x5F6FB709,
        0x0D893F64,
        0x4F121F81,
        0x4F730A48,
    ]
    assert [int(each) for each in philox((0, 0, 0, 0), (0, 0), 10)] == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]


@pytest.mark.parametrize(("size", "dtype"), [(64, BFLOAT16), (128, FLOAT16), (256, FLOAT16)], ids=str)
def test_exactly_the_defined_weights_are_dropped(attention, splits, size, dtype):
    """With equal scores and V the identity, the output is the pattern itself."""
    q, k = np.zeros((2, 37, 4, size), dtype), np.zeros((2, size, 2, size), dtype)
    v = np.broadcast_to(np.eye(size, dtype=dtype)[None, :, None], k.shape)
    out = attention(q, k, v, dropout=0.5, seed=2**63 + 5, num_splits=splits).astype(np.float64)
    for sequence in range(2):
        factors = dropout_factors(0.5, 2**63 + 5, sequence, 4, 37, size)
        assert np.array_equal(out[sequence].transpose(1, 0, 2) * size, factors)


@pytest.mark.parametrize(
    ("module", "size"),
    [("wgmma_f16_64", 64), ("wgmma_f16_64_rows128", 64), ("wgmma_f16_128", 128), ("wgmma_f16_192", 192),
     ("wgmma_f16_256", 256), ("dropout_prefill_f16_128", 128)],
)  # fmt: skip
def test_each_of_hoppers_tiles_drops_the_defined_weights(hopper, module, size):
    """The keys that V shows lie in later tiles. Those of 80 keys may start in the middle of a draw."""
    shown, keys = min(size, 128), 300
    q, k = np.zeros((1, 70, 3, size), FLOAT16), np.zeros((1, keys, 1, size), FLOAT16)
    v = np.eye(keys, shown, -110, FLOAT16)[None, :, None]
    hopper.override(module=module)
    out = hopper(q, k, v, dropout=0.3, seed=11, num_splits=1)
    assert hopper.plans[-1].tile.module == module
    factors = dropout_factors(0.3, 11, 0, 3, 70, keys)[..., 110 : 110 + shown]
    assert np.allclose(out[0].transpose(1, 0, 2), factors / keys, rtol=2e-3, atol=0)


def test_hopper_uses_wgmma_wherever_tma_can_read_the_keys(hopper):
    q, k, v = qkv(1, 70, 48)
    check(hopper, q, k, v, dropout=0.2, seed=3)
    k, v, table = paged(k, v, 8)
    check(hopper, q, k, v, dropout=0.2, seed=3, block_table=table, kv_lengths=ints(48))
    assert [plan.tile.family for plan in hopper.plans] == ["wgmma", "prefill"]


def test_the_share_that_is_dropped_and_its_independence():
    kept = np.stack(
        [dropout_factors(0.1, seed, batch, 4, 256, 256) > 0 for seed in (0, 1) for batch in (0, 1)]
    )
    assert abs(kept.mean() - 0.9) < 0.0015
    for axis in range(4):
        for step in (1, 2):
            assert abs((kept & np.roll(kept, step, axis)).mean() - 0.81) < 0.003


def test_with_the_other_options(attention):
    q, k, v = qkv(2, 70, 150, 4, 2, 192, 128)
    options = {"dropout": 0.2, "seed": 3, "softcap": 20.0, "window": (90, 4), "sinks": normal(4)}
    options |= {"mask": normal(70, 150) > -1, "alibi_slopes": np.full(4, 0.01, np.float32)}
    _, lse = check(attention, q, k, v, **options)
    _, undropped = attention(q, k, v, return_lse=True, **options | {"dropout": 0})
    assert np.allclose(lse, undropped, atol=1e-4)
    k, v, table = paged(k, v, 16)
    check(attention, q, k, v, dropout=0.2, seed=3, block_table=table, kv_lengths=ints(150, 77))


def test_packing_keeps_the_pattern(attention):
    tensors = qkv(2, 50, 50)
    whole = attention(*tensors, dropout=0.3, seed=9, causal=True, num_splits=1)
    limits = boundaries([21, 50])
    out = attention(
        *(packed(each, [21, 50]) for each in tensors),
        dropout=0.3, seed=9, causal=True, num_splits=1, cu_seqlens_q=limits, cu_seqlens_k=limits,
    )  # fmt: skip
    assert same_bits(out, packed(whole, [21, 50]))


def test_a_seed_on_the_device_is_read_at_each_call(attention):
    tensors, seed = qkv(1, 9, 40), np.array([-7])
    assert same_bits(attention(*tensors, dropout=0.5, seed=seed), attention(*tensors, dropout=0.5, seed=-7))
    seed[0] = 8
    assert same_bits(attention(*tensors, dropout=0.5, seed=seed), attention(*tensors, dropout=0.5, seed=8))
    assert not same_bits(attention(*tensors, dropout=0.5, seed=8), attention(*tensors, dropout=0.5, seed=-7))


def test_the_ends_of_the_range(host):
    tensors = qkv(1, 9, 40)
    assert same_bits(host(*tensors, dropout=0.0, seed=1), host(*tensors))
    assert not any(plan.tile.module.startswith("dropout") for plan in host.plans)
    assert not host(*tensors, dropout=1.0, seed=1).any()
    assert not host(*tensors, dropout=1 - 2**-20, seed=1).any()  # it rounds to 65,536 of 65,536
    assert host(*tensors, dropout=2**-20, seed=1).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 0.1}, ArgumentError, "dropout needs a seed"),
        ({"dropout": 1.5, "seed": 0}, ArgumentError, "dropout is a probability"),
        ({"dropout": float("nan"), "seed": 0}, ArgumentError, "dropout must be finite"),
        ({"dropout": "0.1", "seed": 0}, ArgumentTypeError, "dropout must be a Python number"),
        ({"dropout": 0.1, "seed": 0.5}, ArgumentTypeError, "seed must be an int"),
        ({"dropout": 0.1, "seed": 2**64}, ArgumentError, "seed must fit in 64 bits"),
        ({"dropout": 0.1, "seed": ints(1)}, ArgumentTypeError, "seed is int32"),
        ({"dropout": 0.1, "seed": np.zeros(2, np.int64)}, ArgumentError, "seed has shape"),
        ({"dropout": 0.1, "seed": 0, "size": 512}, UnsupportedError, "dropout takes head sizes up to 256"),
    ],
)
def test_refusals(host, counts, options, error, message):
    options = dict(options)
    with pytest.raises(error, match=message):
        host(*qkv(1, 2, 3, size=options.pop("size", 64)), **options)
    assert counts.launches == 0
