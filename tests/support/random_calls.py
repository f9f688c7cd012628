"""Seeded random combinations of shapes and options."""

import numpy as np

from tests.support.attention_inputs import boundaries, ints, normal, packed, paged, qkv
from tests.support.reference import BFLOAT16, FLOAT16

SIZES = [(24, 24), (64, 64), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (400, 320)]


def random_call(seed, sizes=SIZES):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def sometimes(share=0.3):
        return random.random() < share

    batch, kv_heads = pick(1, 2, 3), pick(1, 2)
    queries, keys = int(random.integers(1, pick(5, 40, 210))), int(random.integers(1, pick(70, 420)))
    heads = kv_heads * (pick(1, 2, 3, 8) if queries < 40 else pick(1, 2))
    size, v_size = pick(*sizes)
    q, k, v = qkv(batch, queries, keys, heads, kv_heads, size, v_size, pick(FLOAT16, BFLOAT16))
    options = {"causal": sometimes(0.5), "num_splits": pick(None, 1, 2, 5)}
    if sometimes():
        options["window"] = tuple(int(pick(-1, random.integers(200))) for _ in range(2))
    if sometimes():
        options["softcap"] = pick(2.0, 30.0)
    if sometimes():
        options["sinks"] = normal(heads, dtype=np.float32, seed=seed)
    if sometimes():
        options["alibi_slopes"] = random.random((batch, heads), np.float32) / 8
    if sometimes():
        options["kv_starts"] = ints(*random.integers(keys // 2 + 1, size=batch))
    if sometimes(0.4):
        mask = random.random([pick(1, n, n) for n in (batch, heads, queries, keys)]) < 0.8
        mask[..., random.integers(keys) : random.integers(keys)] = pick(True, False)
        additive = np.where(mask, normal(*mask.shape), -np.inf).astype(pick(FLOAT16, np.float32))
        options |= {"mask": pick(mask, additive), "prepared": sometimes(0.5)}

    options |= {"max_seqlen_q": queries, "max_seqlen_k": keys}
    lengths = random.integers(keys + 1, size=batch)
    storage = pick("dense", "ragged", "paged", "packed")
    if storage == "packed":
        k, v, options["cu_seqlens_k"] = packed(k, lengths), packed(v, lengths), boundaries(lengths)
    elif storage != "dense":
        options["kv_lengths"] = ints(*lengths)
    if storage == "paged":
        k, v, options["block_table"] = paged(k, v, pick(1, 5, 16, 32, 128))
    if sometimes():
        own_queries = random.integers(queries + 1, size=batch)
        q, options["cu_seqlens_q"] = packed(q, own_queries), boundaries(own_queries)
    return (q, k, k[..., :v_size] if sometimes(0.2) else v), options
