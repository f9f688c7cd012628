"""Attention written plainly in NumPy, and what it means to agree with it."""

import ml_dtypes
import numpy as np

from tests.support.philox import dropout_factors

FLOAT16, BFLOAT16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)


def plain_attention(q, k, v, bias, *, scale, softcap, sinks, rounded_to=None, kept=None):
    """One sequence, as [length, heads, size]. In float64, with each step `rounded_to` a type if given."""

    def step(x):
        return x if rounded_to is None else x.astype(rounded_to).astype(np.float64)

    group = q.shape[1] // k.shape[1]
    q, k, v = (step(each).astype(np.float64).transpose(1, 0, 2) for each in (q, k, v))
    logits = step(q @ k.repeat(group, 0).transpose(0, 2, 1) * scale)
    if softcap:
        logits = step(softcap * step(np.tanh(step(logits / softcap))))
    logits = np.where(np.isneginf(bias), -np.inf, step(logits + bias))
    sink = np.full(len(q), -np.inf) if sinks is None else sinks.astype(np.float64)
    logits = np.concatenate([logits, np.broadcast_to(sink[:, None, None], (*logits.shape[:2], 1))], -1)
    top = logits.max(-1, keepdims=True, initial=-1e300)
    powers = np.exp(logits - top)
    total = powers.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]
    weights = step(powers[..., :-1] / np.maximum(total, 1))  # the total is 1 or more, unless it is 0
    if kept is not None:
        weights = step(weights * kept)
    return step(weights @ v.repeat(group, 0)).transpose(1, 0, 2), lse


def _keys_of(index, tensor, *, kv_lengths, kv_batch_index, block_table, cu_seqlens_k):
    row = index if kv_batch_index is None else kv_batch_index[index]
    length = None if cu_seqlens_k is None else cu_seqlens_k[index + 1] - cu_seqlens_k[index]
    if block_table is not None:
        keys = tensor[block_table[row].clip(0, len(tensor) - 1)].reshape(-1, *tensor.shape[2:])
    else:
        keys = tensor[row] if cu_seqlens_k is None else tensor[cu_seqlens_k[index] :]
    return keys[:length][: None if kv_lengths is None else kv_lengths[index]]


def bias_of(index, heads, queries, keys, *, causal, window, mask, alibi_slopes, kv_starts):
    offset = np.arange(keys) - (np.arange(queries) + keys - queries)[:, None]
    left, right = window or (-1, -1)
    hidden = (causal & (offset > 0)) | ((left >= 0) & (offset < -left)) | ((right >= 0) & (offset > right))
    if kv_starts is not None:
        hidden |= np.arange(keys) < kv_starts[index]
    bias = np.zeros((heads, queries, keys))
    if alibi_slopes is not None:
        bias -= (alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[index])[:, None, None] * abs(offset)
    if mask is not None:
        mask = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        own = mask[index if len(mask) > 1 else 0][:, :queries, :keys]
        values = np.where(own, 0.0, -np.inf) if own.dtype == bool else own.astype(np.float64)
        bias += np.where(values <= -65504, -np.inf, values)
    return np.where(hidden, -np.inf, bias)


def reference(
    q, k, v, *, scale=None, causal=False, window=None, mask=None, softcap=None, sinks=None,
    alibi_slopes=None, kv_lengths=None, kv_starts=None, kv_batch_index=None, block_table=None,
    cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, num_splits=None,
    dropout=None, seed=None, rounded_to=None,
):  # fmt: skip
    """The output and log-sum-exp that `fattn` promises for these arguments."""
    where = {
        "kv_lengths": kv_lengths, "kv_batch_index": kv_batch_index,
        "block_table": block_table, "cu_seqlens_k": cu_seqlens_k,
    }  # fmt: skip
    scoring = {"scale": q.shape[-1] ** -0.5 if scale is None else scale, "softcap": softcap, "sinks": sinks}
    results = []
    for index in range(len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1):
        own_q = q[index] if cu_seqlens_q is None else q[cu_seqlens_q[index] : cu_seqlens_q[index + 1]]
        own_k, own_v = (_keys_of(index, tensor, **where).copy() for tensor in (k, v))
        if kv_starts is not None:
            own_k[: kv_starts[index]], own_v[: kv_starts[index]] = 0, 0
        bias = bias_of(
            index, q.shape[-2], len(own_q), len(own_k),
            causal=causal, window=window, mask=mask, alibi_slopes=alibi_slopes, kv_starts=kv_starts,
        )  # fmt: skip
        kept = dropout_factors(dropout, seed, index, *bias.shape) if dropout else None
        results.append(
            plain_attention(own_q, own_k, own_v, bias, rounded_to=rounded_to, kept=kept, **scoring)
        )
    outputs, lses = zip(*results, strict=True)
    if cu_seqlens_q is None:
        return np.stack(outputs), np.stack(lses)
    return np.concatenate(outputs), np.concatenate(lses, -1)


def assert_right(out, lse, q, k, v, **options):
    """Within twice the error of plain attention in q's type (thrice with softcap), plus a last place."""
    exact, exact_lse = reference(q, k, v, **options)
    rough, rough_lse = reference(q, k, v, rounded_to=q.dtype, **options)
    factor = 3 if options.get("softcap") else 2
    assert out.dtype == q.dtype and out.shape == exact.shape
    last_place = 2.0 ** np.floor(np.log2(np.maximum(abs(exact), 2.0**-14))) * float(
        ml_dtypes.finfo(q.dtype).eps
    )
    assert_within(out, exact, factor * abs(rough - exact).max(initial=0) + last_place, "output")
    assert not out[exact == 0].astype(np.float32).any(), "a row that sees nothing must be exactly 0"
    if lse is None:
        return
    assert lse.dtype == np.float32 and lse.shape == exact_lse.shape
    seen = np.isfinite(exact_lse)
    assert np.array_equal(np.isneginf(lse), ~seen)
    # Only the approximate tanh and the rounding of dequantised keys make the log-sum-exp coarser than fp32.
    coarse = options.get("softcap") or k.dtype != q.dtype
    rounding = factor * abs(rough_lse[seen] - exact_lse[seen]).max(initial=0) if coarse else 0
    assert_within(lse[seen], exact_lse[seen], rounding + 1e-4 + 1e-5 * abs(exact_lse[seen]), "log-sum-exp")


def assert_within(actual, exact, allowed, what):
    wrong = ~(abs(actual.astype(np.float64) - exact) <= allowed)
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} values of the {what} are wrong. At {first}: "
            f"{actual[first]}, not {exact[first]:.6g} ± {allowed[first]:.2g}"
        )


def check(attention, q, k, v, *, prepared=False, **options):
    """Call, compare, and return the output and the log-sum-exp."""
    given = {**options, "mask": attention.prepare_mask(options["mask"])} if prepared else options
    out, lse = attention(q, k, v, return_lse=True, **given)
    assert_right(out, lse, q, k, v, **options)
    return out, lse
