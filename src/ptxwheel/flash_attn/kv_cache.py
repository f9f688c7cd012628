"""What flash-attn's functions do to a KV cache before they attend to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.flash_attn import ragged
from ptxwheel.flash_attn.arguments import INTEGERS, batch_of, capacity_of, require_index_vectors
from ptxwheel.flash_attn.later_versions import is_fp8, widened
from ptxwheel.torch.attention_ops.callers_names import Names
from ptxwheel.torch.calls import append, require_tensors

_LARGEST_LENGTH = 2**31 - 1


def update_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    options: dict[str, Any],
    new_names: Sequence[str] = ("k", "v"),
    *,
    starts_new: Tensor | None = None,
    rotary_lengths: Tensor | None = None,
    has_chunks: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Append k and v, if given, and leave the caches' lengths in `options`. Returns q and the caches to read.

    `options` come from `scoring`, with the caller's `kv_lengths`, `kv_batch_index` and `block_table`.
    `new_names` are what the caller calls k and v. They are packed if `starts_new` is given. Rotation starts
    at `rotary_lengths`, and by default at the caches' lengths.
    """
    names = options["names"]
    names = {**names, "k_cache": names.get("k", "k"), "v_cache": names.get("v", "v")}
    names["k"], names["v"] = new_names
    require_tensors(**{"q": q, names["k_cache"]: k_cache, names["v_cache"]: v_cache})
    lengths, rows, table = options["kv_lengths"], options["kv_batch_index"], options["block_table"]
    is_packed = options.get("cu_seqlens_q") is not None
    if q.dim() != (3 if is_packed else 4) or k_cache.dim() != 4:
        raise ArgumentError(
            f"q and {names['k_cache']} need {'three and four' if is_packed else 'four'} dimensions, "
            f"but have {q.dim()} and {k_cache.dim()}"
        )
    batch = batch_of(q, options)
    if table is None and rows is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if isinstance(lengths, Tensor) and lengths.dim() == 0:
        if lengths.dtype != torch.int32 and not lengths.is_floating_point():
            lengths = lengths.long().clamp(-1, _LARGEST_LENGTH).int()
        lengths = lengths.to(q.device).expand(batch)
    elif isinstance(lengths, INTEGERS):
        _check_room(lengths, k if starts_new is None else None, k_cache, table, names)
        lengths = q.new_full((batch,), lengths, dtype=torch.int32)
    elif lengths is not None and not isinstance(lengths, Tensor):
        raise ArgumentTypeError(
            f"{names['kv_lengths']} must be an int or a tensor, not {type(lengths).__name__}"
        )

    options["kv_lengths"] = lengths
    if k is None and v is None and cos is None and sin is None:
        return q, k_cache, v_cache
    if k is None or v is None or lengths is None:
        raise ArgumentError(
            f"appending and rotary embedding need all of {names['k']}, {names['v']} and {names['kv_lengths']}"
        )

    q = widened(q)
    placing = {"block_table": table, "kv_batch_index": rows, "names": names}
    # New keys in fp8 have been divided by their scale already.
    placing["k_scale"] = 1.0 if is_fp8(k) and is_fp8(k_cache) else options.get("k_scale")
    placing["v_scale"] = 1.0 if is_fp8(v) and is_fp8(v_cache) else options.get("v_scale")
    k, v, cos, sin = [widened(each, q.dtype) for each in (k, v, cos, sin)]
    steps = options["causal"] or options["window"] is not None or has_chunks
    if starts_new is None and (cos is sin is None or not (is_packed or rotary_lengths is not None)):
        rotated, options["kv_lengths"] = append(
            k_cache, v_cache, k, v, lengths, q=None if is_packed else q, rotary_cos=cos, rotary_sin=sin,
            rotary_interleaved=interleaved, rotate_q_in_sequence=steps, **placing,
        )  # fmt: skip
        return q if is_packed else rotated, k_cache, v_cache

    starts_q = options.get("cu_seqlens_q")
    _check_new_keys(k, v, starts_new is not None, batch, names)
    require_index_vectors(q, batch + 1, cu_seqlens_q=starts_q, cu_seqlens_k_new=starts_new)
    vectors = {names["kv_lengths"]: lengths, names["kv_batch_index"]: rows, "rotary_seqlens": rotary_lengths}
    require_index_vectors(q, batch, **vectors)
    if cos is not None or sin is not None:
        require_tensors(rotary_cos=cos, rotary_sin=sin)
        first = lengths if rotary_lengths is None else rotary_lengths
        q = ragged.rotate(q, starts_q, first, cos, sin, interleaved, steps)
        k = ragged.rotate(k, starts_new, first, cos, sin, interleaved, steps=True)
    if starts_new is None:
        _, options["kv_lengths"] = append(k_cache, v_cache, k, v, lengths, **placing)
    else:
        options["kv_lengths"] = ragged.append_packed(k_cache, v_cache, k, v, starts_new, lengths, **placing)
    return q, k_cache, v_cache


def _check_new_keys(k: Tensor, v: Tensor, are_packed: bool, batch: Any, names: Names) -> None:
    for name, new in ((names["k"], k), (names["v"], v)):
        require_tensors(**{name: new})
        if new.dim() != (3 if are_packed else 4) or (not are_packed and new.shape[0] != batch):
            axes = "total, heads, head size" if are_packed else f"batch = {batch}, length, heads, head size"
            raise ArgumentError(f"{name} has shape {list(new.shape)} and must be [{axes}]")


def _check_room(
    length: Any, k: Tensor | None, k_cache: Tensor, block_table: Tensor | None, names: Names
) -> None:
    room = capacity_of(k_cache, block_table)
    new = 0 if k is None else k.shape[1]
    if length < 0 or length + new > room:
        raise ArgumentError(
            f"{names['kv_lengths']} is {length} and {names['k']} adds {new}, "
            f"but the cache holds 0 to {room} keys"
        )
