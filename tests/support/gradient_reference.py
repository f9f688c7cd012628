"""The gradients of attention written plainly in NumPy, and what it means to agree with them."""

import ml_dtypes
import numpy as np

from tests.support.attention_inputs import normal
from tests.support.philox import dropout_factors
from tests.support.reference import assert_within, bias_of

NAMES = ("dq", "dk", "dv", "d_sinks")


def plain_gradients(d_out, d_lse, q, k, v, bias, kept, *, scale, softcap, sinks, rounded_to):
    """One sequence, as automatic differentiation would do it, with each step `rounded_to` a type if given."""

    def step(x):
        return x if rounded_to is None else x.astype(rounded_to).astype(np.float64)

    def transposed(x):
        return x.transpose(0, 2, 1)

    def sum_groups(x):
        return step(x.reshape(len(x) // group, group, *x.shape[1:]).sum(1)).transpose(1, 0, 2)

    group = q.shape[1] // k.shape[1]
    d_out, q, k, v = (each.astype(np.float64).transpose(1, 0, 2) for each in (d_out, q, k, v))
    k, v = k.repeat(group, 0), v.repeat(group, 0)
    logits, slope = step(q @ transposed(k) * scale), 1
    if softcap:
        tanh = step(np.tanh(step(logits / softcap)))
        logits, slope = step(softcap * tanh), 1 - tanh**2
    logits = np.where(np.isneginf(bias), -np.inf, step(logits + bias))
    sink = np.full(len(q), -np.inf) if sinks is None else sinks.astype(np.float64)
    top = np.maximum(logits.max(-1, keepdims=True, initial=-1e300), sink[:, None, None])
    powers, sink_power = np.exp(logits - top), np.exp(sink[:, None, None] - top)
    total = np.maximum(powers.sum(-1, keepdims=True) + sink_power, 1)
    weights = step(powers / total)

    d_weights = step(step(d_out @ transposed(v)) * kept)
    mean = (weights * d_weights).sum(-1, keepdims=True) - d_lse[..., None]
    d_scores = step(step(weights * (d_weights - mean)) * slope)
    return (
        step(d_scores @ k * scale).transpose(1, 0, 2),
        sum_groups(step(transposed(d_scores) @ q * scale)),
        sum_groups(step(transposed(step(weights * kept)) @ d_out)),
        step(-step(sink_power / total) * mean)[..., 0],
    )


def reference_gradients(
    d_out, q, k, v, *, d_lse=None, scale=None, causal=False, window=None, mask=None, softcap=None, sinks=None,
    alibi_slopes=None, kv_lengths=None, kv_starts=None, cu_seqlens_q=None, cu_seqlens_k=None,
    max_seqlen_q=None, max_seqlen_k=None, dropout=None, seed=None, rounded_to=None,
):  # fmt: skip
    """The dq, dk, dv and d_sinks that `fattn.backward` promises for these arguments.

    d_sinks is left as [heads, rows of all sequences], to be summed.
    """
    heads = q.shape[-2]
    dq, dk, dv, d_sinks = np.zeros(q.shape), np.zeros(k.shape), np.zeros(v.shape), np.zeros((heads, 0))
    d_lse = np.zeros(q.shape[:-1]) if d_lse is None else d_lse.swapaxes(-1, -2)
    scoring = {"scale": q.shape[-1] ** -0.5 if scale is None else scale, "softcap": softcap, "sinks": sinks}
    for index in range(len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1):
        rows = index if cu_seqlens_q is None else slice(*cu_seqlens_q[index : index + 2])
        keys = index if cu_seqlens_k is None else slice(*cu_seqlens_k[index : index + 2])
        length = None if kv_lengths is None else kv_lengths[index]
        own_k, own_v = k[keys][:length].copy(), v[keys][:length].copy()
        if kv_starts is not None:
            own_k[: kv_starts[index]], own_v[: kv_starts[index]] = 0, 0
        bias = bias_of(
            index, heads, len(q[rows]), len(own_k),
            causal=causal, window=window, mask=mask, alibi_slopes=alibi_slopes, kv_starts=kv_starts,
        )  # fmt: skip
        kept = dropout_factors(dropout, seed, index, *bias.shape) if dropout else 1
        dq[rows], dk[keys][:length], dv[keys][:length], own_d_sinks = plain_gradients(
            d_out[rows], d_lse[rows].T, q[rows], own_k, own_v, bias, kept, rounded_to=rounded_to, **scoring
        )
        d_sinks = np.concatenate([d_sinks, own_d_sinks], 1)
    return dq, dk, dv, d_sinks


def assert_right_gradients(gradients, d_out, q, k, v, **options):
    """Within three times the error of plain attention in q's type, plus a last place."""
    exact = reference_gradients(d_out, q, k, v, **options)
    rough = reference_gradients(d_out, q, k, v, rounded_to=q.dtype, **options)
    eps = float(ml_dtypes.finfo(q.dtype).eps)
    for name, actual, right, plain in zip(NAMES, gradients, exact, rough, strict=False):
        error = plain - right
        if (
            name == "d_sinks"
        ):  # the errors of a head's rows may happen to cancel, so count their usual sum too
            right, error = right.sum(1), np.maximum(abs(error.sum(1)), np.linalg.norm(error, axis=1))
        assert actual.shape == right.shape and actual.dtype == (np.float32 if name == "d_sinks" else q.dtype)
        # Where a row sees one key, its two sums cancel exactly in the reference and only to fp32 in a kernel.
        last_place = np.maximum(2.0 ** np.floor(np.log2(np.maximum(abs(right), 2.0**-14))) * eps, 1e-5)
        assert_within(actual, right, 3 * abs(error).max(initial=0) + last_place, name)


def check_backward(
    attention, q, k, v, *, d_out=None, d_lse=None, prepared=False, deterministic=False, **options
):
    """Call both passes, compare, and return the gradients. d_sinks is among them if there are sinks."""
    given = {**options, "mask": attention.prepare_mask(options["mask"])} if prepared else options
    out, lse = attention(q, k, v, return_lse=True, **given)
    if d_out is None:
        d_out = normal(*out.shape, dtype=q.dtype, seed=4)
    gradients = attention.backward(
        d_out, q, k, v, out, lse,
        d_lse=d_lse, deterministic=deterministic, return_d_sinks="sinks" in options, **given,
    )  # fmt: skip
    assert len(gradients) == 3 + ("sinks" in options)
    assert_right_gradients(gradients, d_out, q, k, v, d_lse=d_lse, **options)
    return gradients
