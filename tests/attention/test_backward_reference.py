"""The reference's gradients are the slopes of the forward reference."""

import numpy as np
import pytest

from tests.support.attention_inputs import ints, normal, qkv
from tests.support.gradient_reference import reference_gradients
from tests.support.reference import reference

PLAIN = {}
SCORING = {
    "softcap": 1.5, "scale": 0.7, "causal": True, "dropout": 0.3, "seed": 5,
    "alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4]), "mask": normal(4, 5, 7, dtype=np.float32),
}  # fmt: skip
RAGGED = {"window": (2, 1), "kv_lengths": ints(7, 3), "kv_starts": ints(2, 0)}
PACKED = {"cu_seqlens_q": ints(0, 4, 10), "cu_seqlens_k": ints(0, 9, 14), "causal": True}


@pytest.mark.parametrize(
    "options", [PLAIN, SCORING, RAGGED, PACKED], ids=["plain", "scoring", "ragged", "packed"]
)
def test_against_finite_differences(options):
    q, k, v = qkv(2, 5, 7, 4, 2, 8, 16, np.float64)
    if options is PACKED:
        q, k, v = (each.reshape(-1, *each.shape[2:]) for each in (q, k, v))
    inputs = {"q": q, "k": k, "v": v, "sinks": normal(4, dtype=np.float64)}
    d_out, d_lse = (normal(*each.shape, dtype=np.float64, seed=4) for each in reference(**inputs, **options))

    def loss(name, change):
        out, lse = reference(**inputs | {name: inputs[name] + change}, **options)
        return (out * d_out).sum() + (lse * d_lse).sum()

    *gradients, d_sinks = reference_gradients(d_out, d_lse=d_lse, **inputs, **options)
    for name, gradient in zip(inputs, (*gradients, d_sinks.sum(1)), strict=True):
        for seed in range(3):
            change = 1e-6 * normal(*gradient.shape, dtype=np.float64, seed=seed)
            slope = (loss(name, change) - loss(name, -change)) / 2
            assert slope == pytest.approx((gradient * change).sum(), rel=1e-6, abs=1e-12), name
