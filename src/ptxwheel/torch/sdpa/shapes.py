"""Brings the shapes that PyTorch's attention takes to `[batch, heads, length, head size]`."""

import math

import torch
from torch import Tensor

from ptxwheel.errors import ArgumentError


def fits_as_given(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        return False
    heads_fit = q[1] == k[1] or k[1] == 1 or (enable_gqa and q[1] > 1)
    return bool(q[0] == k[0] == v[0] and k[1] == v[1] and heads_fit)


def broadcast(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor]:
    """The result's dimensions before its last two, and the tensors as [batch, heads, length, size]."""
    given = [tuple(x.shape) for x in (query, key, value)]
    rank = max(query.dim(), key.dim(), value.dim())
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise ArgumentError(f"query, key and value need at least two dimensions, but have shapes {given}")
    query, key, value = [x[(None,) * (max(rank, 4) - x.dim())] for x in (query, key, value)]

    counts = [x.shape[-3] for x in (query, key, value)]
    heads = max(counts)
    if enable_gqa and any(count == 0 or counts[0] % count for count in counts):
        raise ArgumentError(f"key's and value's heads must divide query's, but they have shapes {given}")
    if not enable_gqa and any(count not in (1, heads) for count in counts):
        raise ArgumentError(
            f"query, key and value have shapes {given}: for grouped heads, pass enable_gqa=True"
        )
    kv_heads = counts[1] if counts[1] == counts[2] else math.lcm(counts[1], counts[2])

    batches = [x.shape[:-3] for x in (query, key, value)]
    if any(a != b and 1 not in (a, b) for sizes in zip(*batches, strict=True) for a in sizes for b in sizes):
        raise ArgumentError(f"the batch dimensions of query, key and value do not broadcast: {given}")
    batch = torch.broadcast_shapes(*batches)

    def spread(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, -1, -1).flatten(0, -4)

    outer = (*batch, heads)
    return (
        outer[len(outer) + 2 - rank :],
        spread(query, heads),
        spread(key, kv_heads),
        spread(value, kv_heads),
    )


def memory_order(query: Tensor) -> list[int]:
    """The batch, head and length axes of a 4-D query, from the outermost in memory to the innermost."""
    if query.is_contiguous() or query.stride(3) != 1:
        return [0, 1, 2]
    order = [0, 1, 2]
    # Sorted by hand, since a compiler cannot sort symbolic strides. An expanded axis has no place of its own.
    for a, b in ((0, 1), (1, 2), (0, 1)):
        if 0 < query.stride(order[a]) < query.stride(order[b]):
            order[a], order[b] = order[b], order[a]
    return order
