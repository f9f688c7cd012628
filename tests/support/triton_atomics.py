"""Triton kernels whose programs share global memory, by locks, counters and atomics."""

import triton
import triton.language as tl


@triton.jit
def column_sums_under_locks(x, partial, locks, n, GROUPS: tl.constexpr, TILE: tl.constexpr):
    """As in a layer norm's backward pass: the first to take a lock stores, and the others add."""
    row, columns = tl.program_id(0), tl.arange(0, TILE)
    lock, own = locks + row % GROUPS, partial + row % GROUPS * n + columns
    values = tl.load(x + row * n + columns, mask=columns < n)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(lock + GROUPS) == 0:
        tl.atomic_xchg(lock + GROUPS, 1)
    else:
        values += tl.load(own, mask=columns < n)
    tl.store(own, values, mask=columns < n)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def last_program_sums(x, partial, done, out, n, TILE: tl.constexpr):
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(partial + tl.program_id(0), tl.sum(tl.load(x + places, mask=places < n, other=0.0)))
    tl.debug_barrier()
    if tl.atomic_add(done, 1) == tl.num_programs(0) - 1:
        programs = tl.arange(0, 32)
        tl.store(out, tl.sum(tl.load(partial + programs, mask=programs < tl.num_programs(0), other=0.0)))


@triton.jit
def split_k(a, b, out, k, TILE: tl.constexpr):
    rows = tl.arange(0, TILE)
    along = tl.program_id(0) * TILE + rows
    left = tl.load(a + rows[:, None] * k + along[None, :], mask=along[None, :] < k, other=0.0)
    right = tl.load(b + along[:, None] * TILE + rows[None, :], mask=along[:, None] < k, other=0.0)
    tl.atomic_add(out + rows[:, None] * TILE + rows[None, :], tl.dot(left, right), sem="relaxed")


@triton.jit
def histogram_and_maximum(x, counts, most, n, TILE: tl.constexpr):
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(x + places, mask=places < n)
    tl.atomic_add(counts + tl.arange(0, 32), tl.histogram(values, 32, mask=places < n))
    tl.atomic_max(most, tl.max(tl.where(places < n, values, 0)))
