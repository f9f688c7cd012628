"""Runs a stage of the build on several threads. The compiler and the assembler both release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def run_all(work: Callable[[Task], Result], tasks: Sequence[Task], jobs: int) -> Iterator[Result]:
    """The results, in the order of `tasks`. An exception cancels the tasks that have not started."""
    pool = ThreadPoolExecutor(jobs, "ptxwheel-build")
    try:
        yield from pool.map(work, tasks)
    finally:
        pool.shutdown(cancel_futures=True)
