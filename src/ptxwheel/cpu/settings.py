"""How the CPU device runs its launches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ptxwheel import environment

is_strict = ContextVar("is_strict", default=False)


@contextmanager
def strict() -> Iterator[None]:
    """Also fault on what a GPU forgives, but is seldom meant.

    That is a warp that exits while others wait for it at a barrier, and a block that ends with arrivals at
    a barrier or with `cp.async` copies that nobody has waited for, or with bulk stores that nobody has
    committed. With tensor memory, it is a missing `tcgen05.fence` or `tcgen05.wait::ld`, and an address that
    leaves out the warp's first lane.
    """
    token = is_strict.set(True)
    try:
        yield
    finally:
        is_strict.reset(token)


def host_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return environment.CPU_THREADS.read() or cores
