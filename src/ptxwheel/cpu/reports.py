"""Words what the core found, with the names and lines of the kernel's source."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ptxwheel.cpu import memory, suppressions
from ptxwheel.cpu.decoder.program import REFUSED
from ptxwheel.cpu.library import Problem
from ptxwheel.cpu.sources import Pointer, Source
from ptxwheel.errors import KernelFault, UnsupportedError
from ptxwheel.ptx.symbols import variable_name

_LONGEST_NAME = 160


class Launch(NamedTuple):
    source: Source
    symbol: str
    parameters: bytes
    regions: Sequence[memory.Region]


def error_of(problem: Problem, launch: Launch) -> Exception:
    source = launch.source
    kind, message = problem.kind.decode(), problem.message.decode(errors="replace")
    kernel, opcode = source.kernel_name(launch.symbol), problem.opcode.decode()
    if kind == "host memory":
        return MemoryError(f"The CPU device ran out of memory in {_shortened(kernel)}.")
    if kind == "unsupported":
        return UnsupportedError(refusal(problem, source, launch.symbol))
    block, thread, places = tuple(problem.block), tuple(problem.thread), source.lines.at(problem.line)
    other = f" at {_place(source, problem.other_line)}" if problem.other_line else ""
    sentences = [f"`{opcode}` at {_place(source, problem.line)}: {_with_names(message)}{other}"]
    pointer = None
    if problem.address:
        region = memory.region_near(problem.address, launch.regions, problem.pointer)
        pointer = _pointer_to(region, problem.parameter, launch)
        sentences.append(_with_names(_whereabouts(problem.address, region, pointer)))
    sentences += _why_not_suppressed(problem, source)
    return KernelFault(
        f"{_shortened(kernel)}, block {block}, thread {thread}, {'. '.join(sentences)}.",
        kind,
        block,
        thread,
        problem.line,
        str(places[0]) if places else None,
        kernel,
        pointer.name if pointer and pointer.name else None,
    )


def refusal(problem: Problem, source: Source, symbol: str = "") -> str:
    what = problem.message.decode(errors="replace")
    what = source.image.refusals.get(problem.line, what) if what == f"`{REFUSED}`" else what
    what += f" in `{problem.opcode.decode()}`" if problem.opcode else ""  # it was found only as it ran
    kernel = f"{_shortened(source.kernel_name(symbol))}, " if symbol else ""
    return (
        f"{kernel}{_place(source, problem.line)}: the CPU device does not support {_with_names(what)}. "
        "Run it on a GPU."
    )


def _place(source: Source, line: int) -> str:
    places = ", inlined at ".join(map(str, source.lines.at(line)))
    return f"{places} (PTX line {line})" if places else f"PTX line {line}"


def _with_names(message: str) -> str:
    return re.sub(r"\b_Z[\w$]+", lambda symbol: variable_name(symbol[0]), message)


def _shortened(name: str) -> str:
    """A library's kernel may have thousands of characters of types. The deepest go first."""
    hidden = name
    while len(hidden) > _LONGEST_NAME and (fewer := re.sub(r"<[^<>]*>", "\0", hidden)) != hidden:
        hidden = fewer
    hidden = hidden if len(hidden) <= _LONGEST_NAME else re.sub(r"\(.*\)$", "(...)", hidden)
    return hidden.replace("\0", "<...>")


def _pointer_to(region: memory.Region | None, offset: int, launch: Launch) -> Pointer | None:
    """The parameter from which the core traced the address, or else the only one that points there."""
    pointers = launch.source.pointers(launch.symbol)
    if offset in pointers or region is None:
        return pointers.get(offset)
    inside = [
        pointer
        for start, pointer in pointers.items()
        if region.begin <= int.from_bytes(launch.parameters[start : start + 8], "little") < region.end
    ]
    return inside[0] if len(inside) == 1 else None


def _whereabouts(address: int, region: memory.Region | None, pointer: Pointer | None) -> str:
    # An array that a call took for a parameter is named after it, and after the kernel once more.
    if region and pointer and pointer.byte is None and f"argument {pointer.argument} of " in region.name:
        return memory.describe(address, region._replace(name=str(pointer)))
    return (f"The address derives from {pointer}. " if pointer else "") + memory.describe(address, region)


def _why_not_suppressed(problem: Problem, source: Source) -> list[str]:
    """A suppression may be for another module, so one that misses is no error by itself."""
    active = suppressions.active()
    if not active:
        return []
    if problem.line in suppressions.ptx_lines(source, active):
        return ["Its line is suppressed, but a launch cannot go on after this fault"]
    if not source.lines.starts:
        return ["No suppression can apply, since this PTX has no source lines: compile it with -lineinfo"]
    idle = [f"{file}:{line}" for file, line in active if not suppressions.ptx_lines(source, ((file, line),))]
    return [f"These suppressions match no code here: {', '.join(idle)}"] if idle else []
