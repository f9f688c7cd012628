"""Attention and rotary embedding in float64, and the rule for agreeing with them.

fp16 and bf16 values are held in float64 too, so that nothing here needs a NumPy type for bf16.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TYPES = ("float16", "bfloat16")
_FRACTION_BITS = {"float16": 10, "bfloat16": 7}
_SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}


def last_place(values: Array, dtype: str) -> Array:
    """The distance between neighbouring numbers of the type, at each value."""
    _, exponents = np.frexp(np.maximum(abs(values), _SMALLEST_NORMAL[dtype]))
    spacing: Array = np.ldexp(1.0, exponents - 1 - _FRACTION_BITS[dtype])
    return spacing


def rounded(values: Array, dtype: str) -> Array:
    """To the nearest number of the type, ties to even. Finite values must be in the type's range."""
    spacing = last_place(values, dtype)
    result: Array = np.rint(values / spacing) * spacing
    return result


def encode(values: Array, dtype: str) -> bytes:
    if dtype == "bfloat16":  # the upper half of a float32
        return (rounded(values, dtype).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).tobytes()
    return values.astype(dtype).tobytes()


def decode(data: bytes, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return np.frombuffer(data, dtype).astype(np.float64)


class WrongResultError(Exception):
    """A kernel ran to its end, and its result breaks the rule."""


def softmax(q: Array, k: Array, bias: Array, step: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The weights and the log-sum-exp, for [batch, heads, length, head size]."""
    scores = step(step(q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5) + bias)
    top = scores.max(-1, keepdims=True, initial=-1e300)
    powers = np.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]
    return step(powers / np.maximum(total, 1)), lse  # the total is 1 or more, unless it is 0


def attention(
    q: Array, k: Array, v: Array, bias: Array, step: Callable[[Array], Array] = np.asarray
) -> tuple[Array, Array]:
    """The output and the log-sum-exp. `bias` is -inf at hidden keys, and `step` may round each stage."""
    group = q.shape[2] // k.shape[2]
    q, k, v = (each.transpose(0, 2, 1, 3) for each in (q, k.repeat(group, 2), v.repeat(group, 2)))
    weights, lse = softmax(q, k, bias, step)
    return step(weights @ v).transpose(0, 2, 1, 3), lse


def rotated(x: Array, cos: Array, sin: Array) -> Array:
    """Rotate neighbouring columns of x, in pairs. Columns beyond the angles stay as they are."""
    end, result = 2 * cos.shape[-1], x.copy()
    first, second = x[..., 0:end:2], x[..., 1:end:2]
    result[..., 0:end:2], result[..., 1:end:2] = first * cos - second * sin, first * sin + second * cos
    return result


def judge_attention(out: Array, lse: Array, q: Array, k: Array, v: Array, bias: Array, dtype: str) -> float:
    """The output's largest error as a share of what is allowed. Raises WrongResultError above 1."""
    exact, exact_lse = attention(q, k, v, bias)
    narrow_k, narrow_v = rounded(k, dtype), rounded(v, dtype)  # which changes only a quantised cache's values
    plain, _ = attention(q, narrow_k, narrow_v, bias, lambda values: rounded(values, dtype))
    sees_keys = np.isfinite(exact_lse)
    allowed = 2 * abs(plain - exact).max() + last_place(exact, dtype)
    share = require_within(out, exact, allowed * sees_keys.swapaxes(1, 2)[..., None], "the output")
    narrow_lse = exact_lse if np.array_equal(narrow_k, k) else attention(q, narrow_k, v, bias)[1]
    slack = 1e-4 + 2 * abs(narrow_lse[sees_keys] - exact_lse[sees_keys]).max(initial=0)
    require_within(lse, exact_lse, np.where(sees_keys, slack + 1e-5 * abs(exact_lse), 0), "the log-sum-exp")
    return share


def require_within(actual: Array, exact: Array, allowed: Array | float, what: str) -> float:
    """The largest error as a share of what is allowed. Where that is 0, the values must be equal."""
    allowed = np.broadcast_to(allowed, exact.shape)
    with np.errstate(invalid="ignore", divide="ignore"):
        shares = np.where(actual == exact, 0, abs(actual - exact) / allowed)
    wrong = ~(shares <= 1)  # NaN too
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise WrongResultError(
            f"{wrong.sum()} of {wrong.size} values of {what} are wrong. The first, at {list(first)}, is "
            f"{actual[first]:.6g} and should be within {allowed[first]:.2g} of {exact[first]:.6g}."
        )
    return float(shares.max())
