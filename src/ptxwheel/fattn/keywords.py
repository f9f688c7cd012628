"""The keywords that `backward` and `warm` take, for editors and type checkers."""

from collections.abc import Sequence
from typing import Any, TypedDict


class BackwardOptions(TypedDict, total=False):
    """As in the forward call."""

    scale: float | None
    causal: bool
    window: Sequence[int] | None
    mask: Any
    softcap: float | None
    sinks: Any
    alibi_slopes: Any
    kv_lengths: Any
    kv_starts: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    num_splits: int | None
    return_lse: bool
    layout: str
    out_layout: str | None
    dropout: float | None
    seed: Any


class WarmOptions(TypedDict, total=False):
    """The fields of `Workload`."""

    dtype: Any
    head_size: int | Sequence[int]
    value_size: int | None
    scale: float | None
    causal: bool
    window: Sequence[int] | None
    softcap: float | None
    mask: Any
    sinks: bool
    alibi: bool
    left_padding: bool
    paged: bool
    strided: bool
    dropout: float | None
    kv_format: str | Sequence[str | None] | None
    merge: bool
    backward: bool
