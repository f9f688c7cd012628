"""The attention calls that are timed, their random inputs, and the check of a result."""

from typing import NamedTuple

import gguf
import numpy as np

_CHECKED_QUERIES = 48
_MOST_ERROR = 0.02  # of a row's largest value; a lost tile of keys gives many times that


class Case(NamedTuple):
    name: str
    queries: int
    keys: int
    heads: int = 8
    kv_heads: int = 8
    head_size: int = 128
    causal: bool = False
    kv_format: str | None = None
    window: int = 0
    """If given, a mask shows each query this many keys, up to its own."""

    def __str__(self):
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        return f"{self.name}, {self.queries} x {self.keys}, {heads}"

    def visible(self):
        """Booleans, [queries, keys], or None if every key is."""
        if not (self.causal or self.window):
            return None
        behind = np.arange(self.keys - self.queries, self.keys)[:, None] - np.arange(self.keys)
        return (behind >= 0) & (behind < (self.window or self.keys))

    def inputs(self):
        """q, k and v, the same in every process. A quantised cache is ggml's bytes."""
        random = np.random.default_rng(0)
        shapes = [(self.queries, self.heads), *[(self.keys, self.kv_heads)] * 2]
        q, *cache = (random.standard_normal((1, *shape, self.head_size), np.float32) for shape in shapes)
        stored = (
            gguf.quantize(each, self._type) if self.kv_format else each.astype(np.float16) for each in cache
        )
        return q.astype(np.float16), *stored

    def check(self, out, contender):
        """Against float64, for every head of some queries that include the first and the last."""
        q, *cache = self.inputs()
        k, v = (gguf.dequantize(each, self._type) if self.kv_format else each for each in cache)
        rows = np.unique(np.linspace(0, self.queries - 1, _CHECKED_QUERIES).astype(int))
        visible = self.visible()
        for head in range(self.heads):
            keys, values = (
                each[0, :, head * self.kv_heads // self.heads].astype(np.float64) for each in (k, v)
            )
            scores = q[0, rows, head] @ keys.T * self.head_size**-0.5
            weights = np.exp(scores - scores.max(1, keepdims=True)) * (
                1 if visible is None else visible[rows]
            )
            expected = weights @ values / weights.sum(1, keepdims=True)
            error = (abs(out[0, rows, head] - expected).max(1) / abs(expected).max(1)).max()
            if not error <= _MOST_ERROR:
                raise RuntimeError(f"{contender} is wrong for {self}: head {head} is off by {error:.1%}")

    @property
    def _type(self):
        return gguf.GGMLQuantizationType[self.kv_format.upper()]
