"""Runs one launch to its end on the host's cores, and passes on its output, counts and fault."""

import ctypes
import itertools
import math
import sys
import threading
from collections.abc import Callable

from ptxwheel.cpu import counts, memory, settings
from ptxwheel.cpu.library import Problem, Request, core

# The core returns to Python after this long, which is where Ctrl-C takes effect.
_SLICE_MICROSECONDS = 50_000
# A launch that is shorter than this is not worth a thread.
_ALONE_MICROSECONDS = 1_000


def run(
    symbol: str,
    module: int,
    kernel: int,
    request: Request,
    error_of: Callable[[Problem, list[memory.Region]], Exception],
) -> None:
    regions, _owners = memory.granted()
    words = [word for each in regions for word in each.words]
    request.regions = (ctypes.c_uint64 * len(words))(*words)
    request.region_count = len(regions)
    request.strict, request.counting = settings.is_strict.get(), bool(counts.active.get())
    library = core()
    workers = min(settings.host_threads(), math.prod(request.grid) // math.prod(request.cluster))
    launch = library.begin_launch(module, kernel, request, workers)
    if not launch:
        raise MemoryError(f"There is no memory left to launch {symbol} on the CPU device.")
    helping: set[int] = set()
    try:
        _work(launch, workers, helping)
        if library.launch_problem(launch, problem := Problem()):
            raise error_of(problem, regions)
        for index in itertools.count():
            if not library.undefined_store(launch, index, problem):
                break
            memory.note_garbage(problem.address, error_of(problem, regions), regions)
        if request.counting:
            counted = _counts(symbol, module, launch)
            for each in counts.active.get():
                each.add(counted)
    finally:
        if not helping:  # after a second Ctrl-C, a thread may be about to look at it
            library.end_launch(launch)


def _work(launch: int, workers: int, helping: set[int]) -> None:
    """`helping` holds the workers whose threads have not finished with the launch."""
    library = core()

    def help_out(worker: int) -> None:
        while not library.run_worker(launch, worker, _SLICE_MICROSECONDS):
            pass
        helping.remove(worker)

    helpers = []
    try:
        if not library.run_worker(launch, 0, _ALONE_MICROSECONDS):
            for worker in range(1, workers):
                helping.add(worker)
                try:
                    (helper := threading.Thread(target=help_out, args=[worker], daemon=True)).start()
                    helpers.append(helper)
                except RuntimeError:  # at a limit of threads, fewer do the work
                    helping.remove(worker)
            while not library.run_worker(launch, 0, _SLICE_MICROSECONDS):
                _print_output(launch)
        for helper in helpers:
            while helper.is_alive():
                helper.join(_SLICE_MICROSECONDS / 1e6)
    finally:
        library.cancel_launch(launch)
        for helper in helpers:
            helper.join()
        _print_output(launch)


def _print_output(launch: int) -> None:
    if size := core().take_output(launch, None, 0):
        buffer = ctypes.create_string_buffer(size)
        core().take_output(launch, buffer, size)
        print(buffer.raw.decode(errors="replace"), end="", file=sys.stdout, flush=True)


def _counts(symbol: str, module: int, launch: int) -> counts.Counts:
    length, number = ctypes.c_uint64(), ctypes.c_uint32()
    read, written, *by_instruction = core().launch_counts(launch, length)[: length.value]
    result = counts.Counts(1, sum(by_instruction[::2]), sum(by_instruction[1::2]), read, written)
    for index, (executed, conflicts) in enumerate(
        zip(by_instruction[::2], by_instruction[1::2], strict=True)
    ):
        if executed:
            opcode = core().describe_instruction(module, index, number).decode()
            line = counts.Line(symbol, number.value, opcode)
            result.instructions_by_line[line] += executed
            if conflicts:
                result.bank_conflicts_by_line[line] += conflicts
    return result
