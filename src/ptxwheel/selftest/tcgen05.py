"""The checks of the tcgen05 family. `ptxwheel tune` runs them all on the code that it may switch on."""

import functools

import numpy as np

from ptxwheel.selftest import reference
from ptxwheel.selftest.reference import Array, rounded
from ptxwheel.selftest.trial import Check, Trial, bias_of


def _bias(queries: int, keys: int, window: tuple[int, int]) -> Array:
    left, right = (keys + queries if side < 0 else side for side in window)
    offsets = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    return bias_of((-left <= offsets) & (offsets <= right))


def _causal(trial: Trial, head_size: int, left: int) -> float:
    """The first rows see nothing, and the halves of a tile see different keys."""
    queries, keys = 397, 333
    tensors = trial.tensors(queries, keys, head_size)
    return trial.attend(*tensors, _bias(queries, keys, (left, 0)), window=(left, 0), num_splits=1)


def _rising(trial: Trial, head_size: int, left: int) -> float:
    """Later keys score higher, so that outputs are rescaled in tensor memory. The keys are also split."""
    q, k, v = trial.tensors(141, 781, head_size)
    q[..., 0], k[..., 0] = 8, rounded(np.arange(781)[:, None] / 10, trial.dtype)
    return trial.attend(q, k, v, _bias(141, 781, (left, -1)), window=(left, -1), num_splits=2)


def _crowded(trial: Trial, head_size: int, left: int) -> float:
    """Each block takes several work items, so that every buffer and barrier is used again."""
    heads = min(3 * trial.kernel.properties.multiprocessors, 450) // 2
    q, k, v = (trial.random(1, length, heads, head_size) for length in (267, 139, 139))
    return trial.attend(q, k, v, _bias(267, 139, (left, 200)), window=(left, 200), num_splits=1)


def _packed(trial: Trial, head_size: int, left: int) -> float:
    """Four heads share a tile. Each sequence's keys are followed by NaN, which belongs to no sequence."""
    lengths, room = ((150, 260), (1, 37), (67, 129)), 300
    sequences = [
        (trial.random(1, queries, 4, head_size), *trial.random(2, 1, keys, 1, head_size))
        for queries, keys in lengths
    ]
    caches = np.full((2, len(lengths), room, 1, head_size), np.nan)
    for index, (_, k, v) in enumerate(sequences):
        caches[:, index, : k.shape[1]] = k[0], v[0]
    starts = np.cumsum([0, *(queries for queries, _ in lengths)])
    results = trial.kernel(
        *map(trial.upload, (np.concatenate([q[0] for q, _, _ in sequences]), *caches)),
        cu_seqlens_q=trial.upload(starts, "int32"),
        kv_lengths=trial.upload(np.array([keys for _, keys in lengths]), "int32"),
        window=(left, 0),
        return_lse=True,
        num_splits=1,
    )
    out, lse = map(trial.download, results)
    return max(
        reference.judge_attention(
            out[None, first:end], lse[None, :, first:end], q, k, v, _bias(*sizes, (left, 0)), trial.dtype
        )
        for first, end, (q, k, v), sizes in zip(starts, starts[1:], sequences, lengths, strict=False)
    )


_CASES = {"causal": _causal, "rising scores": _rising, "many tiles": _crowded, "packed batch": _packed}
_WINDOW = 200


def checks_of_code(head_size: int, lower_bound: bool) -> list[Check]:
    """With a type, these two decide a module's machine code."""
    left, suffix = (_WINDOW, ", window") if lower_bound else (-1, "")
    return [
        Check(
            f"{name}{suffix}, head size {head_size}",
            functools.partial(run, head_size=head_size, left=left),
            "tcgen05",
            head_size,
        )
        for name, run in _CASES.items()
    ]


# With no bound on the right, head size 128 takes the tile of two blocks.
CHECKS = [
    checks_of_code(head_size, lower_bound)[number]
    for number, (head_size, lower_bound) in enumerate([(128, False), (128, True), (64, True), (64, False)])
]
