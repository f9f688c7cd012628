"""Finds the kernels whose warpgroups trade registers with `setmaxnreg`, and how many they must start with."""

import itertools
import math
from collections.abc import Iterator

from ptxwheel.ptx.module import Function, PtxModule
from ptxwheel.ptx.operands import parse_operand
from ptxwheel.ptx.statements import Instruction, mentioning

_GRANULE = 8  # registers are allocated in multiples of this
_REGISTER_FILE = 65536
_WARPGROUP = 128


def trades_registers(module: PtxModule) -> bool:
    return any(any(_trades(module, function)) for function in module.functions)


def most_needed_at_entry(module: PtxModule) -> dict[str, int] | None:
    """Before the constants are put in: no less than `needed_at_entry` will give, or None if unknown."""
    counts = (parse_operand(trade.operands) for each in module.functions for trade in _trades(module, each))
    return needed_at_entry(module) if all(isinstance(count, int) for count in counts) else None


def needed_at_entry(module: PtxModule) -> dict[str, int]:
    """For each kernel that trades registers, how many a thread must start with."""
    needs = {}
    for kernel in module.functions:
        bounds = kernel.attributes
        threads = math.prod(bounds.get(".maxntid") or bounds.get(".reqntid", ()))
        most, blocks = bounds.get(".maxnreg", ()), bounds.get(".minnctapersm", ())
        if threads < 2 * _WARPGROUP or not (most or blocks):
            continue  # an assembler then ignores the instruction
        groups = -(-threads // _WARPGROUP)
        budget = most[0] if most else _REGISTER_FILE // (_WARPGROUP * groups * max(blocks[0], 1))
        raised: set[int] = set()
        lowered: set[int] = set()
        for trade in _trades(module, kernel):
            if isinstance(count := parse_operand(trade.operands), int):
                (raised if "inc" in trade.opcode.split(".") else lowered).add(count)
        # PTX does not say how many warpgroups go each way. An author gives away all that the budget allows.
        totals = (
            takers * high + (groups - takers) * low
            for takers, high, low in itertools.product(range(1, min(groups, 8)), raised, lowered)
        )
        if total := max(
            (each for each in totals if each <= budget // _GRANULE * _GRANULE * groups), default=0
        ):
            needs[kernel.name] = -(-total // groups)
    return needs


def _trades(module: PtxModule, function: Function) -> Iterator[Instruction]:
    for statement in mentioning(module, function, "setmaxnreg"):
        if isinstance(statement, Instruction) and statement.opcode.startswith("setmaxnreg."):
            yield statement
