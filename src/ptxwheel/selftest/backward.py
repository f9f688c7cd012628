"""Checks of the backward pass and of dropout."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ptxwheel.selftest import reference
from ptxwheel.selftest.reference import Array, last_place, rounded
from ptxwheel.selftest.trial import Check, Trial, bias_of, causal_bias

_DROPOUT, _LARGE_SCALE = 0.25, 1e6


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
    tensors = [trial.random(*tensors[0].shape[:3], tensors[2].shape[3]), *tensors]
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


def _ragged(trial: Trial) -> float:
    q, k, v = trial.tensors(77, 141, 192)
    lengths = np.array([141, 70])
    visible = np.arange(141) < lengths[:, None, None, None]
    return _judge(trial, [q, k, v[..., :128]], bias_of(visible), kv_lengths=trial.upload(lengths, "int32"))


def _large_logits(trial: Trial) -> float:
    """One key takes all of each row's weight, but only if two kernels agree on every bit of its score."""
    q, k, v = trial.tensors(77, 141, 128)
    d_out, *tensors = map(trial.upload, (q, q, k, v))
    results = trial.kernel(*tensors, scale=_LARGE_SCALE, return_lse=True)
    dv = trial.download(trial.kernel.backward(d_out, *tensors, *results, scale=_LARGE_SCALE)[2])
    scores = np.einsum("bqhd,bkd->bqhk", q, k[:, :, 0])
    right = np.einsum("bqhk,bqhd->bkd", scores == scores.max(-1, keepdims=True), q)[:, :, None]
    return reference.require_within(dv, right, last_place(right, trial.dtype) + 1e-5, "dv")


def _dropped(trial: Trial, size: int) -> float:
    """With equal scores and V the identity, the forward pass's output is its pattern."""
    q, k, v = trial.tensors(77, size, size)
    identity = np.broadcast_to(np.eye(size)[:, None], v.shape)
    shown = trial.download(trial.kernel(*map(trial.upload, (0 * q, k, identity)), dropout=_DROPOUT, seed=7))
    kept = (shown > 0).transpose(0, 2, 1, 3) / (1 - _DROPOUT)
    reference.require_within(
        kept.mean((2, 3)), np.ones(kept.shape[:2]), 0.03, "the weights' mean after dropout"
    )
    reference.require_within(
        size * shown.transpose(0, 2, 1, 3), kept, last_place(kept, trial.dtype), "the weights"
    )
    return _judge(trial, [q, k, v], np.zeros(1), kept, dropout=_DROPOUT, seed=7)


def _on_tensor_cores(name: str, family: str) -> list[Check]:
    deterministic = functools.partial(_causal, head_size=256, deterministic=True)
    return [
        Check(f"masked on {name}, head size 64", _masked, family),
        Check(f"deterministic on {name}, head size 256", deterministic, family),
        Check(f"large logits on {name}, head size 128", _large_logits, family),
    ]


# The backward pass runs on wgmma with the forward pass's family "wgmma", and on mma.sync with "prefill".
CHECKS = [
    Check("causal, head size 128", functools.partial(_causal, head_size=128), None, 128),
    Check("causal, head size 64", functools.partial(_causal, head_size=64, queries=141)),
    Check("lengths, head size 192/128", _ragged),
    Check("causal, head size 512", functools.partial(_causal, head_size=512, queries=21, keys=69), None, 512),
    Check("dropout, head size 128", functools.partial(_dropped, size=128), None, 128),
    Check("dropout on mma.sync, head size 64", functools.partial(_dropped, size=64), "prefill"),
    Check("dropout on wgmma, head size 256", functools.partial(_dropped, size=256), "wgmma", 256),
    *_on_tensor_cores("mma.sync", "prefill"),
    *_on_tensor_cores("wgmma", "wgmma"),
    Check(
        "on CUDA cores, head size 64", functools.partial(_causal, head_size=64, queries=21, keys=69), "simt"
    ),
]
