"""Quantised caches through `ptxwheel.torch`, eager and compiled."""

import pytest

pytest.importorskip("torch", reason="the adapters need torch")
pytest.importorskip("gguf", reason="it is the reference for ggml's formats")

import torch

from ptxwheel import ArgumentError, ArgumentTypeError
from ptxwheel.torch import append, attention
from tests.support.quantised_caches import dequantise
from tests.support.torch_reference import assert_close, attend, int32, learned, random

WIDTHS = {"q8_0": 68, "q4_0": 36, "fp8": 64}


def empty_cache(name):
    if name is None:
        return torch.zeros(2, 12, 2, 64, dtype=torch.float8_e4m3fn)
    return torch.zeros(2, 12, 2, WIDTHS[name], dtype=torch.uint8)


def values_of(cache, name, scale):
    if name in (None, "fp8"):
        return cache.view(torch.float8_e4m3fn).float() * torch.as_tensor(scale).reshape(-1, 1)
    return torch.tensor(dequantise(cache.cpu().numpy(), name))


@pytest.mark.parametrize(
    ("formats", "backend"),
    [(("q8_0", "q4_0"), "inductor"), (("fp8", "q8_0"), "aot_eager"), ((None, None), "aot_eager")],
)
def test_a_decoding_step(device, formats, backend):
    def step(q, k, v, k_cache, v_cache, lengths):
        _, lengths = append(k_cache, v_cache, k, v, lengths, **options)
        return attention(q, k_cache, v_cache, kv_lengths=lengths, **options)

    options = {"kv_format": formats}
    for name, each, scale in zip(
        ("k_scale", "v_scale"), formats, (0.02, torch.tensor([0.03, 0.05])), strict=True
    ):
        options[name] = scale if each in (None, "fp8") else None
    q, (k, v), lengths = random(2, 1, 4, 64), random(2, 2, 7, 2, 64), int32([0, 0])
    caches, compiled_caches = ([empty_cache(name) for name in formats] for _ in range(2))
    out = step(q, k, v, *caches, lengths)
    compiled = torch.compile(step, fullgraph=True, backend=backend, dynamic=True)
    assert torch.equal(compiled(q, k, v, *compiled_caches, lengths), out)

    scales = options["k_scale"], options["v_scale"]
    stored = [values_of(*each)[:, :7] for each in zip(compiled_caches, formats, scales, strict=True)]
    assert all((a - b).abs().max() < 0.5 for a, b in zip(stored, (k, v), strict=True))
    assert_close(out, attend(q, *stored)[0])


def test_opcheck(device):
    q, (k, v), caches = random(2, 1, 4, 64), random(2, 2, 3, 2, 64), (empty_cache("fp8"), empty_cache("q4_0"))
    options = {"k_format": "fp8", "v_format": "q4_0", "k_scale": torch.ones(1)}
    for operator, arguments in (
        (torch.ops.ptxwheel.append, (*caches, k, v, int32([0, 4]))),
        (torch.ops.ptxwheel.attention, (q, *caches)),
    ):
        assert set(torch.library.opcheck(operator, arguments, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize("make_q", [random, learned], ids=["direct", "operator"])
def test_bad_formats_and_scales_are_named(device, make_q):
    q, cache = make_q(2, 1, 4, 64), empty_cache("fp8")
    with pytest.raises(ArgumentError, match="kv_format must be"):
        attention(q, cache, cache, kv_format="q5_0")
    with pytest.raises(ArgumentError, match="V is fp8 and needs its scale"):
        attention(q, cache, cache, kv_format="fp8", k_scale=1.0)
    with pytest.raises(ArgumentTypeError, match="v_scale must be a number"):
        attention(q, cache, cache, kv_format="fp8", k_scale=1.0, v_scale=[1.0, 1.0])
