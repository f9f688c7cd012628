"""Quantised caches as the gguf package and ml_dtypes make and read them."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.reference import assert_right

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FORMATS = ["q8_0", "q4_0", "fp8"]


def pair_of(kv_format):
    return kv_format if isinstance(kv_format, tuple) else (kv_format, kv_format)


def by_gguf(function, array, name):
    gguf = pytest.importorskip("gguf", reason="the gguf package is the reference for ggml's formats")
    return getattr(gguf.quants, function)(array, gguf.GGMLQuantizationType[name.upper()])


def quantise(tensor, name, scale=1.0):
    """`scale` is for fp8: a number, or one for each head."""
    values = np.ascontiguousarray(tensor, np.float32)
    with np.errstate(all="ignore"):
        if name == "fp8":
            return (values / np.float32(scale).reshape(-1, 1)).clip(-448, 448).astype(FP8)
        if name is None:
            return tensor.copy()
        if not values.size:
            return np.zeros(
                (*values.shape[:-1], values.shape[-1] // 32 * (34 if name == "q8_0" else 18)), np.uint8
            )
        return by_gguf("quantize", values, name)


def dequantise(stored, name, scale=1.0):
    with np.errstate(all="ignore"):
        if name in ("fp8", None):
            return stored.astype(np.float32) * np.float32(scale if name else 1).reshape(-1, 1)
        if not stored.size:
            return np.zeros((*stored.shape[:-1], stored.shape[-1] // (34 if name == "q8_0" else 18) * 32))
        return by_gguf("dequantize", np.ascontiguousarray(stored), name)


def quantised(k, v, kv_format):
    """The two caches, and the options that describe them. Each head of an fp8 cache has its own scale."""
    options, caches = {"kv_format": kv_format}, []
    for tensor, name, option, scale in zip(
        (k, v), pair_of(kv_format), ("k_scale", "v_scale"), (0.02, 0.07), strict=True
    ):
        if name == "fp8":
            options[option] = scale * np.arange(1, tensor.shape[-2] + 1, dtype=np.float32)
        caches.append(quantise(tensor, name, options.get(option, 1.0)))
    return *caches, options


def check_quantised(attention, q, k, v, *, kv_format, prepared=False, **options):
    """Call, and compare with attention over the dequantised values."""
    given = {**options, "mask": attention.prepare_mask(options["mask"])} if prepared else options
    out, lse = attention(q, k, v, kv_format=kv_format, return_lse=True, **given)
    k_format, v_format = pair_of(kv_format)
    k = dequantise(k, k_format, options.pop("k_scale", 1.0))
    v = dequantise(v, v_format, options.pop("v_scale", 1.0))
    assert_right(out, lse, q, k, v, **options)
    return out, lse
