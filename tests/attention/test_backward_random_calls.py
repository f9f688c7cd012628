"""Gradients for seeded random combinations of shapes and options."""

import numpy as np
import pytest

from tests.support.attention_inputs import boundaries, ints, normal, packed, qkv
from tests.support.gradient_reference import check_backward
from tests.support.reference import BFLOAT16, FLOAT16

pytestmark = [pytest.mark.ptx_only, pytest.mark.slow]

HEADS = [(8, 8), (40, 64), (64, 64), (96, 96), (128, 128), (64, 128), (192, 128), (160, 160), (256, 256)]


def random_call(seed):
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    batch, kv_heads = one_of(1, 2, 3), one_of(1, 2)
    queries, keys = int(random.integers(1, one_of(6, 50, 200))), int(random.integers(8, one_of(70, 300)))
    heads = kv_heads * one_of(1, 2, 5 if queries < 50 else 1)
    q, k, v = qkv(batch, queries, keys, heads, kv_heads, *one_of(*HEADS), one_of(FLOAT16, BFLOAT16))
    visible = random.random([one_of(1, n, n) for n in (batch, heads, queries, keys)]) < 0.8
    visible[..., random.integers(keys) : random.integers(keys)] = one_of(True, False)
    biases = np.where(visible, normal(*visible.shape), -np.inf).astype(one_of(FLOAT16, np.float32))
    query_counts, key_counts = random.integers(queries + 1, size=batch), random.integers(keys + 1, size=batch)
    choices = [
        {"causal": True},
        {"window": tuple(int(one_of(-1, random.integers(4, 150))) for _ in range(2))},
        {"softcap": one_of(2.0, 30.0)},
        {"sinks": normal(heads, dtype=np.float32, seed=seed)},
        {"alibi_slopes": random.random((batch, heads), np.float32) / 8},
        {"kv_starts": ints(*random.integers(keys // 2, size=batch))},
        {"mask": one_of(visible, biases), "prepared": one_of(False, True)},
        {"dropout": one_of(0.1, 0.5), "seed": seed},
        {"deterministic": True},
        one_of({"kv_lengths": ints(*key_counts)}, {"cu_seqlens_k": boundaries(key_counts)}),
        {"cu_seqlens_q": boundaries(query_counts)},
    ]
    options = {"max_seqlen_q": queries, "max_seqlen_k": keys}
    for choice in choices:
        options |= choice if random.random() < 0.35 else {}
    if "cu_seqlens_k" in options:
        k, v = packed(k, key_counts), packed(v, key_counts)
    if "cu_seqlens_q" in options:
        q = packed(q, query_counts)
    if random.random() < 0.3:
        options["d_lse"] = normal(*q.shape[:-1], dtype=np.float32, seed=seed).swapaxes(-1, -2)
    return (q, k, v), options


@pytest.mark.parametrize("seed", range(12))
def test_random_call(attention, seed):
    major, minor = attention.properties.arch.capability
    tensors, options = random_call(1000 * (10 * major + minor) + seed)
    check_backward(attention, *tensors, **options)
