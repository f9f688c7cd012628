"""Finds the pointer parameters that a shader only reads through. SPIR-V has no `const` to say so.

A launch then need not copy their arrays back from the device, nor tell autograd that they changed. Each
address is followed through the code, and any use of it that is not known to be a read counts as a write.
"""

from collections import defaultdict
from collections.abc import Iterable

from ptxwheel.spirv import Op, instructions

_CHAINS = (65, 66, 67, 70)  # OpAccessChain and its kin
# Instructions whose result may hold what their operands do, with the operands that are ids.
_CARRY = {
    **dict.fromkeys((*_CHAINS, 80, 83, 117, 120, 124, 128, 130, 169, 245), slice(2, None)),
    Op.CompositeExtract: slice(2, 3),
    82: slice(2, 4),  # OpCompositeInsert
}
# Lines, comparisons, atomic and matrix loads, and merges.
_HARMLESS = (8, 170, 171, 227, 4457, 246, 247)
# Where other instructions have numbers that could pass for ids: OpExtInst, shuffles, switches, matrix stores.
_IDS = {12: slice(4, None), 79: slice(2, 4), 251: slice(1), 4458: slice(2)}
_EVERY_MEMBER = (1 << 128) - 1  # a block has at most a member for each byte


def written_members(code: bytes, block: int) -> int:
    """A bit for each member of the push-constant variable `block` that the shader may write through."""
    flow = _Flow(code, block)
    while flow.advance():
        pass
    return flow.written


class _Flow:
    """For each id, a bit for each member that its value comes from, or that the place it points to holds."""

    def __init__(self, code: bytes, block: int) -> None:
        self.written = 0
        self._block = block
        self._values: dict[int, int] = defaultdict(int)
        self._places: dict[int, int] = defaultdict(int, {block: _EVERY_MEMBER})
        self._constants: dict[int, int] = {}
        self._variables: dict[int, int] = {}  # for a pointer into a function's variable, that variable
        self._parameters: dict[int, list[int]] = {}
        self._body: list[tuple[int, tuple[int, ...]]] = []
        for op, operands in instructions(code):
            if op == Op.Constant:
                self._constants[operands[1]] = operands[2]
            elif op == Op.Function:
                parameters = self._parameters[operands[1]] = []
            elif op == Op.FunctionParameter:
                parameters.append(operands[1])
            elif self._parameters and op == Op.Variable:
                self._variables[operands[1]] = operands[1]
            elif self._parameters and op not in _HARMLESS:
                self._body.append((op, operands))
                if op in _CHAINS and operands[2] in self._variables:
                    self._variables[operands[1]] = self._variables[operands[2]]

    def advance(self) -> bool:
        """One pass over the code. Returns whether it learnt something."""
        before = self._knowledge()
        for op, operands in self._body:
            self._follow(op, operands)
        return self._knowledge() != before

    def _knowledge(self) -> tuple[int, int]:
        """Bits are only ever added, so each makes a sum grow."""
        return sum(self._values.values()), sum(self._places.values())

    def _follow(self, op: int, operands: tuple[int, ...]) -> None:
        values, places = self._values, self._places
        if op == Op.Load:
            values[operands[1]] |= places[operands[2]]
        elif op == Op.Store:
            pointer, value = operands[:2]
            self.written |= values[pointer] | places[value]
            if pointer in self._variables:
                places[self._variables[pointer]] |= values[value]
            else:
                self.written |= values[value]
        elif op == Op.FunctionCall:
            for parameter, argument in zip(self._parameters[operands[2]], operands[3:], strict=True):
                self._carry(parameter, [argument])
        elif op in _CHAINS and operands[2] == self._block and operands[3:] and operands[3] in self._constants:
            places[operands[1]] |= 1 << self._constants[operands[3]]
        elif op in _CARRY:
            self._carry(operands[1], operands[_CARRY[op]])
        else:
            for operand in operands[_IDS.get(op, slice(None))]:
                self.written |= values[operand] | places[operand]

    def _carry(self, result: int, operands: Iterable[int]) -> None:
        for operand in operands:
            self._values[result] |= self._values[operand]
            self._places[result] |= self._places[operand]
