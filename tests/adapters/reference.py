"""flash-attn's documented meaning, in float64."""

import torch

# About four units in the last place of an output of size 1. tests/attention holds the kernels to less.
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-3}


def random(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=TOLERANCES[actual.dtype], rtol=0)


def attend(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """(output, log-sum-exp) for tensors of [..., length, heads, head size]."""
    group = q.shape[-2] // k.shape[-2]
    q, k, v = q.double(), k.double().repeat_interleave(group, -2), v.double().repeat_interleave(group, -2)
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - (torch.arange(queries) + keys - queries)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.masked_fill((left >= 0) & (-ahead > left) | (right >= 0) & (ahead > right), -torch.inf)
    out = torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1)


def rotate(x, cos, sin, positions, interleaved):
    """Rotary embedding of [length, heads, head size], rounded to x's type."""
    pairs = cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turned = torch.complex(x[..., first].double(), x[..., second].double())
    turned = turned * torch.complex(cos.double(), sin.double())[positions, None]
    x = x.clone()
    x[..., first], x[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return x
