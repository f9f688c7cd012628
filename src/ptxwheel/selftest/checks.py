"""The calls that exercise each family. Lengths are odd, so that every call ends in a partial tile."""

import functools

import numpy as np

from ptxwheel.selftest import backward, families_for, quantised, reference, tcgen05
from ptxwheel.selftest.reference import Array, last_place, rounded
from ptxwheel.selftest.trial import BATCH, KV_HEADS, PAGE_SIZE, Check, Trial, bias_of, causal_bias
from ptxwheel.targets import Target


def _up_to(lengths: Array, keys: int) -> Array:
    return bias_of(np.arange(keys) < lengths[:, None, None, None])


def _causal(trial: Trial, queries: int, head_size: int) -> float:
    keys = 333
    bias = causal_bias(queries, keys)
    return trial.attend(*trial.tensors(queries, keys, head_size), bias, causal=True, num_splits=1)


def _masked(trial: Trial, queries: int, head_size: int) -> float:
    keys = 203
    visible = trial.generator.random((queries, keys)) < 0.7
    visible[1] = False
    tensors, mask = trial.tensors(queries, keys, head_size), trial.upload(visible, "bool")
    return trial.attend(*tensors, bias_of(visible), mask=mask, num_splits=1)


def _paged(trial: Trial, queries: int, head_size: int) -> float:
    keys, lengths = 13 * PAGE_SIZE, np.array([201, 37])
    tensors, given = trial.tensors(queries, keys, head_size), trial.upload(lengths, "int32")
    return trial.attend(*tensors, _up_to(lengths, keys), paged=True, kv_lengths=given, num_splits=1)


def _split(trial: Trial, splits: int, cluster: int = 1) -> float:
    """The second sequence is so short that most of its splits are empty. Before 9.0 there are no clusters."""
    trial.kernel.override(cluster=cluster)
    keys = 128 * splits - 5
    lengths = np.array([keys, 70])
    tensors, given = trial.tensors(3, keys, 128), trial.upload(lengths, "int32")
    return trial.attend(*tensors, _up_to(lengths, keys), kv_lengths=given, num_splits=splits)


def _many_sequences(trial: Trial) -> float:
    """So many that a launch of its own checks their boundaries."""
    count = 1025
    q, (k, v), starts = trial.random(count, 1, 1, 8), trial.random(2, count, 2, 1, 8), np.arange(count + 1)
    tensors = [trial.upload(each.reshape(-1, 1, 8)) for each in (q, k, v)]

    def attend(boundaries: Array) -> list[Array]:
        of_q, of_k = trial.upload(boundaries, "int32"), trial.upload(2 * starts, "int32")
        results = trial.kernel(*tensors, cu_seqlens_q=of_q, cu_seqlens_k=of_k, return_lse=True)
        return [trial.download(each) for each in results]

    if not np.isnan(attend(starts % count)[0]).all():
        raise reference.WrongResultError("boundaries that are out of order did not make every output NaN")
    out, lse = attend(starts)
    return reference.judge_attention(out[:, None], lse.T[:, None], q, k, v, np.zeros(1), trial.dtype)


def _merged(trial: Trial) -> float:
    """The parts come from float64, and the second is empty."""
    q, k, v = trial.tensors(5, 90, 128)
    parts = [reference.attention(q, k, v, bias_of(np.arange(90) // 50 == part)) for part in (0, 2, 1)]
    outs, lses = [trial.upload(out) for out, _ in parts], [trial.upload(lse, "float32") for _, lse in parts]
    out, lse = map(trial.download, trial.kernel.merge(outs, lses))
    return reference.judge_attention(out, lse, q, k, v, np.zeros(1), trial.dtype)


def _prepared(trial: Trial, additive: bool) -> float:
    """The mask has clear tiles, hidden tiles, mixed tiles and a row that sees nothing."""
    visible = np.tri(141, 333, 130, dtype=bool)
    visible[-1] = False
    bias = bias_of(visible)
    if additive:
        bias[:, 128:] += trial.generator.integers(-16, 16, bias[:, 128:].shape) / 8  # exact in every type
    mask = trial.kernel.prepare_mask(trial.upload(bias) if additive else trial.upload(visible, "bool"))
    return trial.attend(*trial.tensors(*visible.shape, 64), bias, mask=mask, num_splits=1)


def _appended(trial: Trial, paged: bool) -> float:
    tokens, capacity, head_size, lengths = 5, 3 * PAGE_SIZE, 128, np.array([0, 29])
    q, k, v = trial.tensors(tokens, tokens, head_size)
    angles = trial.generator.uniform(0, 2 * np.pi, (capacity, 48))
    cos, sin = rounded(np.cos(angles), trial.dtype), rounded(np.sin(angles), trial.dtype)
    positions = lengths[:, None] + np.arange(tokens)
    page_size = PAGE_SIZE if paged else capacity
    pages = np.arange(BATCH * capacity // page_size)
    table = (trial.generator.permutation(pages) if paged else pages).reshape(BATCH, -1)
    k_cache, v_cache = trial.random(2, len(pages), page_size, KV_HEADS, head_size)

    caches = trial.upload(k_cache), trial.upload(v_cache)
    new_q, new_lengths = trial.kernel.append(
        *caches,
        trial.upload(k),
        trial.upload(v),
        trial.upload(lengths, "int32"),
        q=trial.upload(q),
        rotary_cos=trial.upload(cos),
        rotary_sin=trial.upload(sin),
        block_table=trial.upload(table, "int32") if paged else None,
    )

    places = np.take_along_axis(table, positions // page_size, 1), positions % page_size
    q, k = (reference.rotated(x, cos[positions][:, :, None], sin[positions][:, :, None]) for x in (q, k))
    k_cache[places], v_cache[places] = k, v
    allowed = np.zeros_like(k_cache)
    allowed[places] = last_place(k, trial.dtype)
    return max(
        reference.require_within(trial.download(caches[0]), k_cache, allowed, "the K cache"),
        reference.require_within(trial.download(caches[1]), v_cache, 0, "the V cache"),
        reference.require_within(trial.download(new_q), q, last_place(q, trial.dtype), "the rotated q"),
        reference.require_within(trial.download(new_lengths), lengths + tokens, 0, "the new lengths"),
    )


_OTHERS = {
    "merge": [Check(f"{count} splits", functools.partial(_split, splits=count)) for count in (3, 19)]
    + [
        Check("8 splits in one cluster", functools.partial(_split, splits=8, cluster=8)),
        Check("6 splits in clusters of 2", functools.partial(_split, splits=6, cluster=2)),
        Check("1,025 packed sequences", _many_sequences),
        Check("three results", _merged),
    ],
    "append": [
        Check("contiguous cache", functools.partial(_appended, paged=False)),
        Check("paged cache", functools.partial(_appended, paged=True)),
    ],
    "prepare_mask": [
        Check("boolean mask", functools.partial(_prepared, additive=False)),
        Check("additive mask", functools.partial(_prepared, additive=True)),
    ],
    "tcgen05": tcgen05.CHECKS,
    "quantised": quantised.CHECKS,
    "backward": backward.CHECKS,
}
_ATTENTION = (
    ("causal", _causal, 128),
    ("masked", _masked, 64),
    ("paged", _paged, 256),
    ("causal", _causal, 512),
)


def checks_of(family: str, arch: Target) -> list[Check]:
    """The most usual call comes first."""
    if family in _OTHERS:
        return [each for each in _OTHERS[family] if each.family in (None, *families_for(arch))]
    queries = {"decode": 3, "simt": 37}.get(family, 141)
    return [
        Check(
            f"{name}, head size {size}", functools.partial(run, queries=queries, head_size=size), family, size
        )
        for name, run, size in _ATTENTION
    ]
