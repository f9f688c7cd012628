"""Checks of the backward pass and of dropout."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxwheel.selftest import reference
from ptxwheel.selftest.reference import Array, last_place, rounded
from ptxwheel.selftest.trial import Check, Trial, bias_of, causal_bias

_DROPOUT = 0.25


def gradients(
    tensors: list[Array], bias: Array, kept: Array | float, step: Callable[[Array], Array] = np.asarray
) -> list[Array]:
    """dq, dk and dv for d_out, q, k and v with one KV head. `kept` is dropout's factor for each weight."""
    d_out, q, k, v = (each.transpose(0, 2, 1, 3) for each in tensors)
    weights, _ = reference.softmax(q, k, bias, step)
    d_weights = step(step(d_out @ v.swapaxes(2, 3)) * kept)
    d_scores = (
        step(weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))) * q.shape[-1] ** -0.5
    )
    dk, dv = d_scores.swapaxes(2, 3) @ q, step(weights * kept).swapaxes(2, 3) @ d_out
    sums = d_scores @ k, dk.sum(1, keepdims=True), dv.sum(1, keepdims=True)
    return [step(each).transpose(0, 2, 1, 3) for each in sums]


def _judge(
    trial: Trial, tensors: list[Array], bias: Array, kept: Array | float = 1.0, **options: Any
) -> float:
    """`tensors` are q, k and v."""
    tensors = [trial.random(*tensors[0].shape), *tensors]
    d_out, q, k, v = map(trial.upload, tensors)
    deterministic = options.pop("deterministic", False)
    out, lse = trial.kernel(q, k, v, return_lse=True, **options)
    results = trial.kernel.backward(d_out, q, k, v, out, lse, deterministic=deterministic, **options)
    exact = gradients(tensors, bias, kept)
    plain = gradients(tensors, bias, kept, lambda values: rounded(values, trial.dtype))
    return max(
        reference.require_within(
            trial.download(result), right, 3 * abs(rough - right).max() + last_place(right, trial.dtype), name
        )
        for name, result, right, rough in zip(("dq", "dk", "dv"), results, exact, plain, strict=True)
    )


def _causal(trial: Trial, head_size: int, queries: int = 77, keys: int = 141, **options: Any) -> float:
    tensors = list(trial.tensors(queries, keys, head_size))
    return _judge(trial, tensors, causal_bias(queries, keys), causal=True, **options)


def _masked(trial: Trial) -> float:
    visible = trial.generator.random((77, 141)) < 0.7
    visible[1] = False
    return _judge(
        trial, list(trial.tensors(77, 141, 64)), bias_of(visible), mask=trial.upload(visible, "bool")
    )


def _dropped(trial: Trial) -> float:
    """With equal scores and V the identity, the forward pass's output is its pattern."""
    q, k, v = trial.tensors(77, 128, 128)
    identity = np.broadcast_to(np.eye(128)[:, None], v.shape)
    shown = trial.download(trial.kernel(*map(trial.upload, (0 * q, k, identity)), dropout=_DROPOUT, seed=7))
    kept = (shown > 0).transpose(0, 2, 1, 3) / (1 - _DROPOUT)
    reference.require_within(
        kept.mean((2, 3)), np.ones(kept.shape[:2]), 0.03, "the weights' mean after dropout"
    )
    reference.require_within(
        128 * shown.transpose(0, 2, 1, 3), kept, last_place(kept, trial.dtype), "the weights"
    )
    return _judge(trial, [q, k, v], np.zeros(1), kept, dropout=_DROPOUT, seed=7)


# A target whose forward pass has the family "prefill" runs the backward pass on mma.sync.
CHECKS = [
    Check("causal, head size 128", functools.partial(_causal, head_size=128), None, 128),
    Check("masked, head size 64", _masked, "prefill"),
    Check(
        "deterministic, head size 256",
        functools.partial(_causal, head_size=256, deterministic=True),
        "prefill",
    ),
    Check("dropout, head size 128", _dropped, None, 128),
    Check(
        "on CUDA cores, head size 64", functools.partial(_causal, head_size=64, queries=21, keys=69), "simt"
    ),
]
