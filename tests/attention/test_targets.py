"""Sizes come from the loaded modules, whatever the GPU; and warming covers whatever a call then loads."""

import itertools

import numpy as np
import pytest

import ptxwheel
from tests.support.attention_inputs import ints, paged, qkv
from tests.support.on_cpu import cpu_attention, record_modules
from tests.support.quantised_caches import quantised
from tests.support.reference import BFLOAT16, FLOAT16, check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "arch"), [("7.5", "9.0"), ("8.0", "9.0"), ("8.0", "8.9"), ("10.0", "12.0")]
)
@pytest.mark.parametrize("size", [128, 512])
def test_an_older_target_on_a_newer_gpu(monkeypatch, target, arch, size):
    attention = cpu_attention(monkeypatch, target, arch)
    for queries in (1, 70):
        check(attention, *qkv(1, queries, 200, 2, 1, size), causal=True)


@pytest.mark.parametrize("target", ["6.1", "7.5", "8.6", "9.0a"])
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_calls_load_only_what_was_warmed(monkeypatch, target, dtype):
    attention = cpu_attention(monkeypatch, target)
    loaded = record_modules(monkeypatch, attention)
    options = {"window": (100, 0), "softcap": 30.0}
    attention.warm(dtype=dtype, head_size=48, mask=[None, "prepared", "bool"], paged=True, **options)
    warmed = set(loaded)
    for queries, keys in [(1, 1), (1, 600), (40, 90), (70, 600)]:
        q, k, v = qkv(1, queries, keys, 4, 1, 48, dtype=dtype)
        *caches, table = paged(k, v, 16)
        attention.append(*caches, k[:, :1], v[:, :1], ints(0), block_table=table)
        mask = np.ones((queries, keys), bool)
        prepared = [
            attention.prepare_mask(mask.astype(each)) for each in (bool, FLOAT16, BFLOAT16, np.float32)
        ]
        for given in (None, mask, *prepared):
            attention(
                q, *caches, block_table=table, kv_lengths=ints(keys), max_seqlen_k=keys, mask=given, **options
            )
    assert loaded == warmed


@pytest.mark.parametrize("target", ["6.1", "7.5", "9.0a"])
@pytest.mark.parametrize("kv_format", ["q8_0", ("fp8", "q4_0")], ids=str)
def test_calls_on_a_quantised_cache_load_only_what_was_warmed(monkeypatch, target, kv_format):
    attention = cpu_attention(monkeypatch, target)
    loaded = record_modules(monkeypatch, attention)
    attention.warm(dtype="float16", head_size=96, kv_format=kv_format, merge=True)
    warmed = set(loaded)
    assert all(name.startswith(("quantised_", "merge")) for name, *_ in warmed)
    for queries, keys in [(1, 1), (1, 600), (7, 90), (70, 200)]:
        q, k, v = qkv(1, queries, keys, 4, 1, 96)
        *caches, options = quantised(k, v, kv_format)
        attention.append(*caches, k[:, :1], v[:, :1], ints(0), **options)
        out, lse = attention(q, *caches, return_lse=True, **options)
        attention.merge([out, out], [lse, lse])
    assert loaded == warmed


@pytest.mark.parametrize("target", ["6.1", "7.5", "8.6", "9.0a"])
def test_training_loads_only_what_was_warmed(monkeypatch, target):
    attention = cpu_attention(monkeypatch, target)
    loaded = record_modules(monkeypatch, attention)
    attention.warm(dtype="float16", head_size=48, dropout=0.1, mask=[None, "bool"], backward=True)
    warmed = set(loaded)
    for (queries, keys), masked in itertools.product([(1, 1), (70, 600)], (False, True)):
        tensors = qkv(1, queries, keys, 2, 1, 48)
        options = {"dropout": 0.3, "seed": 1, "mask": np.ones((queries, keys), bool) if masked else None}
        out, lse = attention(*tensors, return_lse=True, **options)
        attention.backward(out, *tensors, out, lse, deterministic=masked, **options)
    assert loaded == warmed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_dim": 128}, "no option 'head_dim'. Did you mean head_size"),
        ({"dtype": "float32"}, "dtype must be one of float16, bfloat16"),
        ({"head_size": 100}, "head_size is 100 and must be a multiple of 8"),
        ({"kv_format": "q6_k"}, "kv_format must be"),
        ({"kv_format": "q8_0", "backward": True}, "The backward pass does not take kv_format"),
        (
            {"head_size": 72, "kv_format": "q4_0"},
            "head_size is 72, and kv_format q4_0 needs a multiple of 32",
        ),
    ],
)
def test_warm_refuses_what_no_call_could_use(host, options, message):
    with pytest.raises(ptxwheel.Error, match=message):
        host.warm(**options)
