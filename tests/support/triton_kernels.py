"""Ordinary Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        along = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * k + along[None, :], mask=rows[:, None] < m, other=0.0)
        right = tl.load(b + along[:, None] * n + columns[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * n + columns[None, :], sums, mask=rows[:, None] < m)


@triton.jit
def matmul_by_descriptors(a, b, out, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, DEPTH])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [DEPTH, TILE])
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [TILE, TILE])
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, DEPTH):
        sums = tl.dot(left.load([row, start]), right.load([start, column]), sums)
    result.store([row, column], sums)


@triton.jit
def attention(q, k, v, out, keys, scale, TILE: tl.constexpr):
    square = tl.arange(0, TILE)[:, None] * TILE + tl.arange(0, TILE)[None, :]
    own = tl.program_id(0) * TILE * TILE + square
    queries = tl.load(q + own)
    top, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, keys, TILE):
        scores = tl.dot(queries, tl.trans(tl.load(k + start * TILE + square))) * scale
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(v + start * TILE + square)
        sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None])
        top, total = new_top, total * rescale + tl.sum(weights, 1)
    tl.store(out + own, (sums / total[:, None]).to(queries.dtype))


@triton.jit
def statistics(x, out, total, length, TILE: tl.constexpr):
    places = tl.arange(0, TILE)
    row = tl.load(x + tl.program_id(0) * length + places, mask=places < length, other=-float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    own = out + tl.program_id(0) * 2 * TILE + places
    tl.store(own, tl.cumsum(powers / tl.sum(powers, 0), 0))
    tl.store(own + TILE, tl.sort(row))
    tl.atomic_add(total, tl.argmax(row, 0))


@triton.jit
def specialised_matmul(a, b, out, m, n, k, TILE: tl.constexpr, DEPTH: tl.constexpr):
    """Each block takes a row of tiles, and has warps of its own for loads and for products."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, DEPTH])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [DEPTH, 64])
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [TILE, 64])
    row = tl.program_id(0) * TILE
    for column in tl.range(0, n, 64, flatten=True, warp_specialize=True):
        sums = tl.zeros((TILE, 64), tl.float32)
        for start in range(0, k, DEPTH):
            sums = tl.dot(left.load([row, start]), right.load([start, column]), sums)
        result.store([row, column], sums)
