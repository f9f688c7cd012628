"""Random arguments for attention calls."""

import numpy as np

from tests.support.reference import FLOAT16


def normal(*shape, dtype=FLOAT16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def qkv(batch, queries, keys, heads=2, kv_heads=None, size=64, v_size=None, dtype=FLOAT16):
    kv_heads = kv_heads or heads
    return (
        normal(batch, queries, heads, size, dtype=dtype, seed=1),
        normal(batch, keys, kv_heads, size, dtype=dtype, seed=2),
        normal(batch, keys, kv_heads, v_size or size, dtype=dtype, seed=3),
    )


def ints(*values):
    return np.array(values, np.int32)


def boundaries(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def packed(tensor, lengths):
    return np.concatenate([rows[:length] for rows, length in zip(tensor, lengths, strict=True)])


def paged(k, v, page_size):
    """Shuffled pages of K and V, with NaN wherever no key is, and their table."""
    batch, keys = k.shape[:2]
    width = -(-keys // page_size)
    table = np.random.default_rng(keys).permutation(batch * width + 2)[2:].reshape(batch, width)
    caches = [np.full((batch * width + 2, page_size, *each.shape[2:]), np.nan, each.dtype) for each in (k, v)]
    positions = np.arange(keys)
    for cache, tensor in zip(caches, (k, v), strict=True):
        cache[table[:, positions // page_size], positions % page_size] = tensor
    return *caches, table.astype(np.int32)


def same_bits(first, second):
    return first.shape == second.shape and first.tobytes() == second.tobytes()
