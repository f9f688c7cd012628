"""Checks of quantised caches: `append` writes one, and attention reads it."""

import functools
from typing import Any

import numpy as np

from ptxwheel.fattn.check.formats import BLOCK_VALUES, Format, Row
from ptxwheel.selftest import reference
from ptxwheel.selftest.reference import Array
from ptxwheel.selftest.trial import BATCH, Check, Trial, causal_bias

_FP8_SCALE = 1 / 64


def dequantised(stored: Array, kind: Format) -> Array:
    """The values of uint8 rows, without an fp8 cache's scale."""
    blocks = stored.reshape(-1, kind.block_bytes)
    if kind is Format.fp8:
        exponents, fractions = (blocks >> 3 & 15).astype(int), blocks & 7
        magnitudes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
        values = np.where(blocks & 0x7F == 0x7F, np.nan, np.where(blocks & 0x80, -magnitudes, magnitudes))
    else:
        scales, data = blocks[:, :2].copy().view(np.float16).astype(np.float64), blocks[:, 2:]
        values = scales * (
            data.view(np.int8) if kind is Format.q8_0 else np.hstack([data & 15, data >> 4]) - 8.0
        )
    return values.reshape(*stored.shape[:-1], -1)


def _rounding(values: Array, kind: Format) -> Array:
    """The most that quantising may move each value."""
    if kind is Format.fp8:
        return np.maximum(abs(values) / 16, _FP8_SCALE / 1024)
    largest = abs(values).reshape(-1, BLOCK_VALUES).max(1).repeat(BLOCK_VALUES).reshape(values.shape)
    bound: Array = largest * ((0.5 / 127 if kind is Format.q8_0 else 1 / 8) + 2**-10)
    return bound


def _written_and_read(
    trial: Trial, kinds: tuple[Format, Format], queries: int, head_size: int, splits: int
) -> float:
    keys = 141
    q, *tensors = trial.tensors(queries, keys, head_size)
    options: dict[str, Any] = {"kv_format": [kind.name for kind in kinds]}
    options |= {
        f"{name}_scale": _FP8_SCALE for name, kind in zip("kv", kinds, strict=True) if kind is Format.fp8
    }
    shapes = [(*tensors[0].shape[:3], Row(kind, head_size).nbytes) for kind in kinds]
    caches = [trial.upload(np.full(shape, 0xFF), "uint8") for shape in shapes]
    k, v, lengths = *map(trial.upload, tensors), trial.upload(np.zeros(BATCH), "int32")
    trial.kernel.append(caches[0], caches[1], k, v, lengths, **options)

    held = []
    for name, cache, values, kind in zip("KV", caches, tensors, kinds, strict=True):
        held.append(
            dequantised(trial.download(cache).astype(np.uint8), kind)
            * (_FP8_SCALE if kind is Format.fp8 else 1)
        )
        reference.require_within(held[-1], values, _rounding(values, kind), f"the {name} cache")
    options["num_splits"] = splits
    out, lse = map(
        trial.download, trial.kernel(trial.upload(q), *caches, causal=True, return_lse=True, **options)
    )
    return reference.judge_attention(out, lse, q, held[0], held[1], causal_bias(queries, keys), trial.dtype)


def _check(family: str, k: Format, v: Format, queries: int, head_size: int, splits: int = 0) -> Check:
    run = functools.partial(
        _written_and_read, kinds=(k, v), queries=queries, head_size=head_size, splits=splits
    )
    return Check(f"{family}, {k.name} and {v.name}, head size {head_size}", run, family, head_size)


CHECKS = [
    _check("decode", Format.q8_0, Format.q4_0, 3, 128),
    _check("decode", Format.q4_0, Format.fp8, 3, 96),
    _check("decode", Format.fp8, Format.q8_0, 3, 256, splits=2),
    _check("decode", Format.q4_0, Format.q4_0, 3, 512, splits=2),
    _check("prefill", Format.q4_0, Format.q8_0, 77, 128),
    _check("prefill", Format.fp8, Format.fp8, 77, 64),
    _check("matrix", Format.q8_0, Format.fp8, 77, 128),
    _check("simt", Format.q4_0, Format.fp8, 3, 64),
]
