"""Types, head sizes and lengths."""

import numpy as np
import pytest

from tests.support.attention_inputs import ints, normal, qkv, same_bits
from tests.support.reference import BFLOAT16, FLOAT16, check

HEAD_SIZES = [
    (8, 8),
    (64, 64),
    (72, 72),
    (128, 128),
    (192, 128),
    (64, 136),
    (256, 256),
    (512, 512),
    (576, 512),
]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize(("size", "v_size"), HEAD_SIZES)
@pytest.mark.slow
def test_head_sizes(family, size, v_size, dtype):
    check(family, *qkv(1, 70, 171, 2, 1, size, v_size, dtype), causal=True, num_splits=1)


def test_the_family_fixture_runs_its_family(family):
    check(family, *qkv(1, 2, 5))
    check(family, *qkv(1, 200, 5))
    assert [each.tile.family for each in family.plans] == [family.family] * 2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 700), (63, 65), (128, 256), (193, 129), (400, 400)]
)
def test_lengths(family, queries, keys, causal, splits):
    check(family, *qkv(2, queries, keys, heads=1), causal=causal, num_splits=splits)


@pytest.mark.parametrize(
    ("size", "v_size"), [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (576, 512)]
)
@pytest.mark.parametrize("queries", [1, 4, 150])
@pytest.mark.slow
def test_the_planners_own_choice(attention, queries, size, v_size):
    heads = 8 if queries < 100 else 2
    check(
        attention,
        *qkv(1, queries, 520 if queries < 100 else 200, heads, 1, size, v_size, BFLOAT16),
        causal=True,
    )


@pytest.mark.parametrize(("size", "v_size"), [(576, 512), (192, 128), (96, 32)])
@pytest.mark.parametrize("queries", [1, 9])
def test_v_is_a_view_of_k(family, queries, size, v_size, splits):
    q, k, _ = qkv(2, queries, 230, 16, 1, size)
    check(family, q, k, k[..., :v_size], causal=True, kv_lengths=ints(230, 97), num_splits=splits)


@pytest.mark.parametrize("group", [1, 3, 5, 7, 16, 20, 128])
def test_groups_of_query_heads(family, group, splits):
    check(family, *qkv(1, 3, 140, 2 * group, 2), causal=True, num_splits=splits)


@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2, 1e-9])
def test_scales(family, scale):
    check(family, *qkv(1, 20, 150), scale=scale, causal=True)


def test_logits_far_from_zero(family, splits):
    q, k, v = qkv(1, 20, 300, dtype=BFLOAT16)
    # The largest logit grows from tile to tile, so earlier sums have to be rescaled.
    k = (k.astype(np.float32) * np.linspace(1, 40, 300)[:, None, None]).astype(BFLOAT16)
    check(family, q, k, v, num_splits=splits)


@pytest.mark.parametrize("num_splits", [4, 5, 9, 17, 70])
def test_any_number_of_splits_merges(attention, num_splits):
    check(attention, *qkv(1, 1, 4500, 3, 1, 40), num_splits=num_splits)


def test_results_repeat_bit_for_bit(family):
    q, k, v = qkv(2, 5, 900, 4, 2)
    first, *others = (family(q, k, v, num_splits=5) for _ in range(3))
    assert all(same_bits(first, other) for other in others)


@pytest.mark.ptx_only  # few Vulkan drivers allocate so much at once
def test_offsets_past_four_gigabytes(family):
    stride = 2**32 + 128
    memory = np.zeros(stride + 4 * 25600, np.uint8)  # untouched pages cost the host nothing
    q, k, v, out = (
        np.ndarray((2, 100, 2, 64), FLOAT16, memory, n * 25600, (stride, 256, 128, 2)) for n in range(4)
    )
    q[...], k[...], v[...] = (normal(2, 100, 2, 64, seed=seed) for seed in range(3))
    family(q, k, v, out=out)
    assert same_bits(out, check(family, q.copy(), k.copy(), v.copy())[0])
