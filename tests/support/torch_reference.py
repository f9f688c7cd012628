"""flash-attn's documented meaning, in float64."""

import torch

from tests.support.philox import dropout_factors

# About four units in the last place of an output of size 1. tests/attention holds the kernels to less.
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-3}


def random(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=TOLERANCES[actual.dtype], rtol=0)


def learned(*shape, dtype=torch.float16):
    return random(*shape, dtype=dtype).requires_grad_()


def gradients(results, inputs):
    """The gradients of a sum of the results' finite values, with weights that depend only on the shapes."""
    loss = 0
    for result in results if isinstance(results, tuple | list) else [results]:
        weights = (torch.arange(result.numel(), device=result.device) * 7 % 11 - 5).view(result.shape) / 4
        loss = loss + (result.masked_fill(result.isinf(), 0) * weights).sum()
    return torch.autograd.grad(loss, inputs)


def assert_same_gradients(results, expected, inputs):
    """Within the type's tolerance, for each unit of the largest gradient."""
    for found, wanted in zip(gradients(results, inputs), gradients(expected, inputs), strict=True):
        unit = max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(found, wanted, atol=TOLERANCES[inputs[0].dtype] * unit, rtol=0)


def attend(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None,
    sinks=None, kept=1.0,
):  # fmt: skip
    """(output, log-sum-exp) for tensors of [..., length, heads, head size]. `kept` multiplies the weights."""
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
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1)[..., :keys] * ~blind * kept, v)
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)


def kept_by(probability, seed, batch, *sizes):
    """What dropout multiplies the weights by, as [batch, heads, queries, keys]."""
    factors = [dropout_factors(probability, int(seed), each, *sizes) for each in range(batch)]
    return torch.stack([torch.tensor(each) for each in factors])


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
