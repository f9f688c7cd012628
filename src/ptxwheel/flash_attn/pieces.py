"""FlashAttention-3's `attention_chunk` and `seqused_q`, which are met by cutting each sequence into pieces.

A piece is a sequence to fattn: the queries of one chunk with that chunk's keys, or the unused queries with no
keys. A piece's last query sits at its last key, as fattn expects. The cuts are found on the device.
"""

from typing import Any

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError, ArgumentTypeError
from ptxwheel.fattn.check.formats import SCALE_NAMES
from ptxwheel.flash_attn.arguments import batch_of, capacity_of, require_index_vectors


def cut_into_pieces(
    q: Tensor, k: Tensor, v: Tensor, used: Tensor | None, chunk: Any, trains: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Rewrites `options` for the pieces, and returns the tensors to read, of which q is now packed.

    `used` is each sequence's number of queries, and `chunk` is 0 for none. A sequence with a length out of
    range gives NaN.
    """
    if not isinstance(chunk, (int, torch.SymInt)) or chunk < 0:
        raise ArgumentTypeError(f"attention_chunk must be an int that is 0 or more, not {chunk!r}")
    table, rows, starts_k = [options.get(name) for name in ("block_table", "kv_batch_index", "cu_seqlens_k")]
    starts_q, is_packed = options.get("cu_seqlens_q"), starts_k is not None and table is None
    if q.dim() != (4 if starts_q is None else 3) or not k.dim() == v.dim() == (3 if is_packed else 4):
        raise ArgumentError(
            f"q, k and v have shapes {[list(each.shape) for each in (q, k, v)]}: each must be "
            "[batch, length, heads, head size], or [total, heads, head size] with its cu_seqlens"
        )
    batch = batch_of(q, options)
    _check_vectors(q, k, used, batch, options)

    def steps(count: Any) -> Tensor:
        return torch.arange(count, device=q.device)

    longest = min(options.get("max_seqlen_q") or q.shape[0], q.shape[0])
    if starts_q is None:
        longest, starts_q, q = q.shape[1], steps(batch + 1) * q.shape[1], q.flatten(0, 1)
    if trains and not is_packed and table is None and rows is None:  # the backward pass shares no keys
        is_packed, starts_k, k, v = True, steps(batch + 1) * k.shape[1], k.flatten(0, 1), v.flatten(0, 1)

    # From here on, each array is [batch, 1] or [batch, pieces], in int64.
    def column(given: Tensor | None, default: Any) -> Any:
        return default if given is None else given.long()[:, None]

    share_q = column(starts_q.diff(), None)
    zeros = torch.zeros_like(share_q)
    capacity = capacity_of(k, table)
    share_k = column(None if starts_k is None else starts_k.diff(), zeros + capacity)
    queries, padding = column(used, share_q), column(options.get("kv_starts"), zeros)
    end = column(options.get("kv_lengths"), share_k)
    valid = (queries >= 0) & (queries <= share_q) & (padding >= 0) & (end >= 0)
    valid &= end <= (share_k if is_packed else capacity)
    queries, keys = queries.clamp(zeros, share_q), (end - padding).clamp(min=0)

    query_cuts, key_cuts = torch.cat([zeros, queries], 1), torch.cat([zeros, keys], 1)
    if chunk:
        position = keys - queries  # of the first query
        edges = (position // chunk + steps((max(longest, 1) + chunk - 2) // chunk + 2)) * chunk
        valid &= edges[:, -1:] >= keys  # or else max_seqlen_q was too small
        query_cuts, key_cuts = (edges - position).clamp(zeros, queries), edges.clamp(zeros, keys)
    counts, key_cuts = key_cuts.diff(), key_cuts + padding
    if used is None:
        query_cuts, key_cuts = query_cuts[:, :-1], key_cuts[:, :-1]
    else:
        counts = torch.cat([counts, zeros], 1)
    pieces = counts.shape[1]

    def boundaries(starts: Tensor, cuts: Tensor) -> Tensor:
        return torch.cat([(starts[:-1, None] + cuts).flatten(), starts[-1:]]).int()

    options.update(cu_seqlens_q=boundaries(starts_q, query_cuts), max_seqlen_q=min(longest, chunk or longest))
    if is_packed and starts_k is not None:
        options.update(cu_seqlens_k=boundaries(starts_k, key_cuts.clamp(zeros, share_k)), kv_starts=None)
    else:
        rows = steps(batch).int() if rows is None else rows
        options.update(cu_seqlens_k=None, kv_batch_index=rows[:, None].expand(-1, pieces).flatten())
        options["kv_starts"] = key_cuts.flatten().int()
        counts = (key_cuts + counts).where(counts > 0, 0)
    options["kv_lengths"] = counts.where(valid, -1).flatten().int()
    if chunk:
        options["max_seqlen_k"] = chunk
    for name in SCALE_NAMES:
        if isinstance(scale := options.get(name), Tensor) and scale.dim() == 2 and scale.shape[0] == batch:
            options[name] = scale[:, None].expand(-1, pieces, -1).flatten(0, 1)
    return q, k, v


def _check_vectors(q: Tensor, k: Tensor, used: Tensor | None, batch: Any, options: dict[str, Any]) -> None:
    """fattn will see only what is computed from them."""
    names = options["names"]
    per_sequence = {
        names.get(name, name): options.get(name) for name in ("kv_lengths", "kv_starts", "kv_batch_index")
    }
    require_index_vectors(q, batch, seqused_q=used, **per_sequence)
    require_index_vectors(
        q, batch + 1, **{name: options.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    )
    table = options.get("block_table")
    has_rows = options.get("kv_batch_index") is None and (table is not None or k.dim() == 4)
    if has_rows and len(k if table is None else table) != batch:
        name = names.get("k", "k") if table is None else names.get("block_table", "block_table")
        raise ArgumentError(f"{name} must have a row for each of the {batch} sequences")
