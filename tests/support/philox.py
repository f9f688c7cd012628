"""The dropout pattern that docs/training.md defines, in NumPy."""

import numpy as np


def philox(counter, key, rounds):
    low = np.uint64(0xFFFFFFFF)
    a, b, c, d = np.broadcast_arrays(*(np.asarray(each, np.uint64) for each in counter))
    for step in range(rounds):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        key_0, key_1 = (
            np.uint64((k + step * n) % 2**32) for k, n in zip(key, (0x9E3779B9, 0xBB67AE85), strict=True)
        )
        a, b, c, d = (second >> 32) ^ b ^ key_0, second & low, (first >> 32) ^ d ^ key_1, first & low
    return a, b, c, d


def dropout_factors(probability, seed, sequence, heads, queries, keys):
    """[heads, queries, keys]: 0 for a weight that is dropped, and 1 / (1 - probability) for the others."""
    seed = int(np.asarray(seed).item()) % 2**64
    head, query, key = np.ogrid[:heads, :queries, :keys]
    words = philox((key // 32 * 4 + key % 8 // 2, query, head, sequence), (seed % 2**32, seed >> 32), 7)
    bits = np.choose(key % 32 // 8, words) >> (key % 2 * 16).astype(np.uint64) & 0xFFFF
    return np.where(bits < round(probability * 65536), 0.0, 1 / (1 - probability) if probability < 1 else 0.0)
