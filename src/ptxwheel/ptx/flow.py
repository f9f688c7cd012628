"""One function as basic blocks, with the places where each register is written."""

import bisect
import functools
from collections import defaultdict
from typing import NamedTuple

from ptxwheel.ptx.declarations import Declaration, place_in_range
from ptxwheel.ptx.module import Function, PtxModule
from ptxwheel.ptx.statements import BodyDirective, Brace, Instruction, Label, Location, Statement, statements
from ptxwheel.ptx.tokens import PtxSyntaxError, names_in, split_commas

# These write their first operand, unless that is an address, and no other. Any other instruction is taken to
# write every register that it names.
_WRITE_ONLY_THE_FIRST = frozenset({
    "abs", "add", "and", "atom", "bfe", "bfi", "cp", "cvt", "cvta", "div", "ex2", "fma", "ld", "ldmatrix",
    "lg2", "mad", "max", "min", "mma", "mov", "mul", "neg", "not", "or", "prmt", "rcp", "red", "rem", "selp",
    "setp", "shfl", "shl", "shr", "st", "stmatrix", "sub", "tanh", "vote", "wgmma", "xor",
})  # fmt: skip
_MOST_EDGES_PER_BLOCK = 16
_BRANCHES = ("bra", "bra.uni", "brx.idx", "brx.idx.uni")


@functools.cache
def _writes_only_the_first(opcode: str) -> bool:
    return opcode.partition(".")[0] in _WRITE_ONLY_THE_FIRST


def _first_operand(operands: str) -> str:
    """Nothing for an address, whose registers are only read."""
    if operands.startswith("{"):  # a vector holds no other
        vector, _, rest = operands.partition("}")
        return f"{vector} {rest.partition(',')[0]}"
    return "" if operands.startswith("[") else "".join(split_commas(operands)[:1])


class BasicBlock:
    """Straight-line code. A nested scope, which is what inline assembly makes, counts as straight-line."""

    __slots__ = ("branch", "end", "following", "kept", "label", "sources", "start", "targets")

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.label: Label | None = None
        self.branch: Instruction | None = None  # its last instruction, if that is a branch
        self.targets: tuple[BasicBlock, ...] = ()
        self.following: BasicBlock | None = None  # where it goes on if it does not branch
        self.sources: list[BasicBlock] = []  # the blocks that lead here
        self.kept: list[Statement] = []  # labels, declarations and the like, which outlast dead code


class Write(NamedTuple):
    position: int
    block: BasicBlock
    instruction: Instruction | None
    """None unless the instruction always runs, and writes all of this register and nothing else."""


class FlowGraph:
    """Raises PtxSyntaxError for a function whose control flow or registers it does not fully understand."""

    def __init__(self, module: PtxModule, function: Function) -> None:
        if any(each.space == ".reg" for each in (*function.results, *function.parameters)):
            raise PtxSyntaxError("a register has a value that no instruction wrote")
        self.blocks = [BasicBlock(function.body)]
        # An instruction that is sure to write the register and no other, or else only where one ends.
        self._writers: defaultdict[str, list[Instruction | int]] = defaultdict(list)
        self._writes: dict[str, list[Write]] = {}
        self._registers: set[str] = set()
        self._ranges: dict[str, int] = {}
        self._labels: dict[str, BasicBlock] = {}
        self._jump_tables: dict[str, list[str]] = {}
        self._scopes: list[tuple[set[str], set[str]]] = []  # the labels of each, and its branches' targets
        writers, scopes = self._writers, self._scopes
        for statement in statements(module, function):
            if type(statement) is Instruction:
                opcode, guard, operands, _, end = statement
                first = operands.partition(",")[0].strip()
                if _writes_only_the_first(opcode) and first.removeprefix("%").isidentifier():
                    writers[first].append(end if guard or scopes else statement)
                else:
                    self._read_instruction(statement)
            elif isinstance(statement, Brace):
                self._read_brace(statement)
            elif not isinstance(statement, Instruction):
                self._read_other(statement)
        self.blocks[-1].end = function.end - 1
        self._ends = [block.end for block in self.blocks]
        self._link()

    def writes_to(self, name: str) -> list[Write]:
        """In order. Empty for all but the scalar registers that the function declares before its code."""
        if name not in self._writes:
            prefix, number = place_in_range(name)
            is_own = name in self._registers or (number is not None and number < self._ranges.get(prefix, 0))
            self._writes[name] = list(map(self._write, self._writers.get(name, ()) if is_own else ()))
        return self._writes[name]

    def in_jump_tables(self) -> set[BasicBlock]:
        """The blocks whose labels a `.branchtargets` names, whether or not a branch uses that table."""
        tables = (each for block in self.blocks for each in block.kept if isinstance(each, BodyDirective))
        return {self._labels[n] for each in tables for n in names_in(each.arguments) if n in self._labels}

    def _write(self, writer: Instruction | int) -> Write:
        position, instruction = (writer, None) if isinstance(writer, int) else (writer.end, writer)
        return Write(position, self.blocks[bisect.bisect_left(self._ends, position)], instruction)

    def _read_instruction(self, instruction: Instruction) -> None:
        opcode, guard, operands, _, end = instruction
        block, operation = self.blocks[-1], opcode.partition(".")[0]
        if _writes_only_the_first(opcode):
            operands = _first_operand(operands.lstrip())
        elif operation in ("bra", "brx"):
            if opcode not in _BRANCHES or len(split_commas(operands)) != 1 + (operation == "brx"):
                raise PtxSyntaxError(f"the branch {opcode} is of an unknown kind")
            if self._scopes:
                self._scopes[-1][1].add(operands.rpartition(",")[2].strip())
            else:
                block.branch = instruction
                self._begin_block(end, falls_through=bool(guard))
            return
        elif operation in ("ret", "exit") and not (guard or self._scopes):
            self._begin_block(end, falls_through=False)
        for name in names_in(operands):
            self._writers[name].append(end)

    def _read_brace(self, brace: Brace) -> None:
        if brace.opens:
            self._scopes.append((set(), set()))
            return
        if not self._scopes:
            raise PtxSyntaxError("a brace closes nothing")
        labels, targets = self._scopes.pop()
        if not labels.issuperset(targets):
            raise PtxSyntaxError("a branch leaves its scope")

    def _read_other(self, statement: Label | Location | BodyDirective | Declaration) -> None:
        block = self.blocks[-1]
        if isinstance(statement, Location):  # a later one may say that it was inlined here
            block.kept.append(statement)
        elif self._scopes:
            if isinstance(statement, Label):
                self._scopes[-1][0].add(statement.name)
            elif isinstance(statement, BodyDirective) and statement.name == ".branchtargets":
                self._scopes[-1][1].update(names_in(statement.arguments))
        elif isinstance(statement, Label):
            block = self._labels[statement.name] = self._begin_block(statement.start, falls_through=True)
            block.label = statement
            block.kept.append(statement)
        elif isinstance(statement, Declaration):
            block.kept.append(statement)
            is_before_code = len(self.blocks) == 1 and not self._writers
            if statement.space == ".reg" and statement.lanes == 1 and is_before_code:
                self._declare(statement)
        elif statement.name != ".pragma":
            block.kept.append(statement)
            if statement.name == ".branchtargets" and block.label:
                self._jump_tables[block.label.name] = names_in(statement.arguments)

    def _declare(self, declaration: Declaration) -> None:
        for each in declaration.declarators:
            if each.range_size is not None:
                self._ranges[each.name] = each.range_size
            elif not each.dimensions:
                self._registers.add(each.name)

    def _begin_block(self, position: int, falls_through: bool) -> BasicBlock:
        last, block = self.blocks[-1], BasicBlock(position)
        last.end = position
        if falls_through:
            last.following = block
            block.sources.append(last)
        self.blocks.append(block)
        return block

    def _link(self) -> None:
        if self._scopes:
            raise PtxSyntaxError("a scope is never closed")
        for name in self._writers:
            prefix = name.rstrip("0123456789")
            digits = len(name) - len(prefix)
            if digits > 1 and (digits > 9 or name[-digits] == "0") and prefix in self._ranges:
                raise PtxSyntaxError(f"{name} is a second name for a register")
        edges = 0
        try:
            for block in self.blocks:
                if block.branch:
                    name = block.branch.operands.rpartition(",")[2].strip()
                    names = self._jump_tables[name] if block.branch.opcode.startswith("brx") else [name]
                    if (edges := edges + len(names)) > _MOST_EDGES_PER_BLOCK * len(self.blocks):
                        raise PtxSyntaxError("so many branches share jump tables that the work is not linear")
                    block.targets = tuple(self._labels[each] for each in names)
                    for target in block.targets:
                        target.sources.append(block)
        except KeyError as error:
            raise PtxSyntaxError(f"{error} is no label") from None
