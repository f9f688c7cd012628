"""The calls that exercise each family. Lengths are odd, so that every call ends in a partial tile."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ptxwheel.fattn import FlashAttention
from ptxwheel.fattn.check.features import Features
from ptxwheel.selftest import reference
from ptxwheel.selftest.formats import Array, last_place, rounded
from ptxwheel.selftest.transfer import download, upload

_BATCH, _HEADS, _KV_HEADS, _PAGE_SIZE = 2, 2, 1, 16


class Trial:
    """One check's kernel, element type and random numbers."""

    def __init__(self, kernel: FlashAttention, dtype: str) -> None:
        self.kernel, self.dtype = kernel, dtype
        self.generator = np.random.default_rng(0)

    def random(self, *shape: int) -> Array:
        return rounded(self.generator.standard_normal(shape), self.dtype)

    def upload(self, values: Array, dtype: str | None = None) -> Any:
        return upload(values, dtype or self.dtype, self.kernel.device)

    def tensors(self, queries: int, keys: int, head_size: int) -> tuple[Array, Array, Array]:
        k, v = self.random(2, _BATCH, keys, _KV_HEADS, head_size)
        return self.random(_BATCH, queries, _HEADS, head_size), k, v

    def attend(
        self, q: Array, k: Array, v: Array, bias: Array, *, paged: bool = False, **options: Any
    ) -> float:
        """Call with `options`, and judge the result against attention with `bias`."""
        stored = [k, v]
        if paged:
            order = self.generator.permutation(_BATCH * k.shape[1] // _PAGE_SIZE)
            stored = [x.reshape(-1, _PAGE_SIZE, *x.shape[2:])[np.argsort(order)] for x in stored]
            options["block_table"] = self.upload(order.reshape(_BATCH, -1), "int32")
        out = self.upload(np.full(q.shape, np.nan))  # so that a value which is never written shows
        _, lse = self.kernel(*map(self.upload, (q, *stored)), out=out, return_lse=True, **options)
        return reference.judge_attention(download(out), download(lse), q, k, v, bias, self.dtype)


class Check(NamedTuple):
    name: str
    run: Callable[[Trial], float]
    """Returns the largest error as a share of what is allowed."""
    family: str | None = None
    """The attention family that the check forces."""
    head_size: int = 64

    def suits(self, kernel: FlashAttention, dtype: str) -> bool:
        """Whether the kernel's target has a module of the family for this type and head size."""
        tiles = kernel.planner.tiles(Features(dtype), self.head_size, self.head_size)
        return any(self.family in (None, tile.family) for tile in tiles)


def _bias(visible: Array) -> Array:
    return np.where(visible, 0.0, -np.inf)


def _up_to(lengths: Array, keys: int) -> Array:
    return _bias(np.arange(keys) < lengths[:, None, None, None])


def _causal(trial: Trial, queries: int, head_size: int) -> float:
    keys = 333
    bias = _bias(np.tri(queries, keys, keys - queries, dtype=bool))
    return trial.attend(*trial.tensors(queries, keys, head_size), bias, causal=True, num_splits=1)


def _masked(trial: Trial, queries: int, head_size: int) -> float:
    keys = 203
    visible = trial.generator.random((queries, keys)) < 0.7
    visible[1] = False
    tensors, mask = trial.tensors(queries, keys, head_size), trial.upload(visible, "bool")
    return trial.attend(*tensors, _bias(visible), mask=mask, num_splits=1)


def _paged(trial: Trial, queries: int, head_size: int) -> float:
    keys, lengths = 13 * _PAGE_SIZE, np.array([201, 37])
    tensors, given = trial.tensors(queries, keys, head_size), trial.upload(lengths, "int32")
    return trial.attend(*tensors, _up_to(lengths, keys), paged=True, kv_lengths=given, num_splits=1)


def _split(trial: Trial, splits: int) -> float:
    """The second sequence is so short that most of its splits are empty."""
    keys = 128 * splits - 5
    lengths = np.array([keys, 70])
    tensors, given = trial.tensors(3, keys, 128), trial.upload(lengths, "int32")
    return trial.attend(*tensors, _up_to(lengths, keys), kv_lengths=given, num_splits=splits)


def _prepared(trial: Trial, additive: bool) -> float:
    """The mask has clear tiles, hidden tiles, mixed tiles and a row that sees nothing."""
    visible = np.tri(141, 333, 130, dtype=bool)
    visible[-1] = False
    bias = _bias(visible)
    if additive:
        bias[:, 128:] += trial.generator.integers(-16, 16, bias[:, 128:].shape) / 8  # exact in every type
    mask = trial.kernel.prepare_mask(trial.upload(bias) if additive else trial.upload(visible, "bool"))
    return trial.attend(*trial.tensors(*visible.shape, 64), bias, mask=mask, num_splits=1)


def _appended(trial: Trial, paged: bool) -> float:
    tokens, capacity, head_size, lengths = 5, 3 * _PAGE_SIZE, 128, np.array([0, 29])
    q, k, v = trial.tensors(tokens, tokens, head_size)
    angles = trial.generator.uniform(0, 2 * np.pi, (capacity, 48))
    cos, sin = rounded(np.cos(angles), trial.dtype), rounded(np.sin(angles), trial.dtype)
    positions = lengths[:, None] + np.arange(tokens)
    page_size = _PAGE_SIZE if paged else capacity
    pages = np.arange(_BATCH * capacity // page_size)
    table = (trial.generator.permutation(pages) if paged else pages).reshape(_BATCH, -1)
    k_cache, v_cache = trial.random(2, len(pages), page_size, _KV_HEADS, head_size)

    caches = trial.upload(k_cache), trial.upload(v_cache)
    new_q, new_lengths = trial.kernel.append(
        *caches,
        trial.upload(k),
        trial.upload(v),
        trial.upload(lengths, "int32"),
        q=trial.upload(q),
        rotary_cos=trial.upload(cos),
        rotary_sin=trial.upload(sin),
        block_table=trial.upload(table, "int32") if paged else None,
    )

    places = np.take_along_axis(table, positions // page_size, 1), positions % page_size
    q, k = (reference.rotated(x, cos[positions][:, :, None], sin[positions][:, :, None]) for x in (q, k))
    k_cache[places], v_cache[places] = k, v
    allowed = np.zeros_like(k_cache)
    allowed[places] = last_place(k, trial.dtype)
    return max(
        reference.require_within(download(caches[0]), k_cache, allowed, "the K cache"),
        reference.require_within(download(caches[1]), v_cache, 0, "the V cache"),
        reference.require_within(download(new_q), q, last_place(q, trial.dtype), "the rotated q"),
        reference.require_within(download(new_lengths), lengths + tokens, 0, "the new lengths"),
    )


_HELPERS = {
    "merge": [Check(f"{count} splits", functools.partial(_split, splits=count)) for count in (3, 19)],
    "append": [
        Check("contiguous cache", functools.partial(_appended, paged=False)),
        Check("paged cache", functools.partial(_appended, paged=True)),
    ],
    "prepare_mask": [
        Check("boolean mask", functools.partial(_prepared, additive=False)),
        Check("additive mask", functools.partial(_prepared, additive=True)),
    ],
}
_ATTENTION = (
    ("causal", _causal, 128),
    ("masked", _masked, 64),
    ("paged", _paged, 256),
    ("causal", _causal, 512),
)


def checks_of(family: str) -> list[Check]:
    """The most usual call comes first."""
    if family in _HELPERS:
        return _HELPERS[family]
    queries = {"decode": 3, "simt": 37}.get(family, 141)
    return [
        Check(
            f"{name}, head size {size}", functools.partial(run, queries=queries, head_size=size), family, size
        )
        for name, run, size in _ATTENTION
    ]
