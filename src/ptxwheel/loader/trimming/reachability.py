"""Proves which blocks of a function cannot run.

A register is known at some point if every write that can reach that point gives the same number. A branch on
a known predicate has one way out. That leaves other blocks unreachable, and so their writes no longer count.
"""

from collections import deque
from collections.abc import Iterator

from ptxwheel.loader.trimming.arithmetic import Value, literal, result_of
from ptxwheel.loader.trimming.blocks import FLOAT_REGISTER, BasicBlock, FunctionBody, Write

# Bounds on the effort. Reaching one only leaves some dead code to the assembler.
_LONGEST_CHAIN = 40  # of instructions from a constant to a branch
_LONGEST_SEARCH = 48  # of blocks, for the writes that reach a point
_MOST_ROUNDS = 8


class Reachability:
    def __init__(self, function: FunctionBody) -> None:
        self._function = function
        self.live = set(function.blocks)
        self.only_way_out: dict[BasicBlock, BasicBlock | None] = {}  # for each block whose branch is decided
        self._results: dict[int, Value] = {}  # by an instruction's position
        for _ in range(_MOST_ROUNDS):  # each relies only on what is already proved
            decided = len(self.only_way_out)
            self.live = self._reachable()
            if len(self.only_way_out) == decided:
                break
            self._results = {at: value for at, value in self._results.items() if value is not None}

    def _reachable(self) -> set[BasicBlock]:
        waiting = self._function.blocks[:1]
        reached = set(waiting)
        while waiting:
            block = waiting.pop()
            if block.branch and block not in self.only_way_out:
                self._decide(block)
            is_decided = block in self.only_way_out
            for way in (self.only_way_out[block],) if is_decided else (*block.targets, block.following):
                if way is not None and way not in reached:
                    reached.add(way)
                    waiting.append(way)
        return reached

    def _decide(self, block: BasicBlock) -> None:
        assert block.branch
        guard, is_indexed = block.branch["guard"], block.branch["opcode"].startswith("brx")
        if guard:
            value = self._value(guard.lstrip("!"), block.end, block, 0)
            if value is not None and bool(value) == guard.startswith("!"):
                self.only_way_out[block] = block.following
            elif value is not None and not is_indexed:
                self.only_way_out[block] = block.targets[0]
        elif is_indexed:
            index = self._value(block.branch["operands"].partition(",")[0].strip(), block.end, block, 0)
            if index is not None and 0 <= index < len(block.targets):
                self.only_way_out[block] = block.targets[index]

    def _value(self, operand: str, position: int, block: BasicBlock, depth: int) -> Value:
        """Return an operand's value for the instruction that ends at `position`."""
        writes = self._function.writes.get(operand)
        if writes is None or depth > _LONGEST_CHAIN or FLOAT_REGISTER.fullmatch(operand):
            return literal(operand)
        if len(writes) == 1:  # a read that comes before it is undefined
            return self._result(writes[0], depth)
        value = None
        for write in self._reaching(writes, position, block):
            result = self._result(write, depth)
            if result is None or value not in (None, result):
                return None
            value = result
        return value

    def _reaching(self, writes: list[Write], position: int, block: BasicBlock) -> Iterator[Write]:
        """Yield the writes that may be the last before a position, or all if the search is too long."""
        if earlier := [write for write in writes if write[1] is block and write[0] < position]:
            yield earlier[-1]
            return
        last_in = {write[1]: write for write in writes}
        seen: set[BasicBlock] = set()
        waiting = deque([block])
        while waiting and len(seen) <= _LONGEST_SEARCH:
            later = waiting.popleft()
            for source in later.sources:
                leads_here = source in self.live and self.only_way_out.get(source, later) is later
                if leads_here and source not in seen:
                    seen.add(source)
                    if source in last_in:
                        yield last_in[source]
                    else:
                        waiting.append(source)
        if waiting:
            yield from (write for write in writes if write[1] in self.live)

    def _result(self, write: Write, depth: int) -> Value:
        position, block, instruction = write
        if instruction is None:
            return None
        if position not in self._results:
            self._results[position] = None  # one that depends on itself is unknown
            sources = instruction["sources"].split(",")
            self._results[position] = result_of(
                instruction["plain"],
                len(sources),
                lambda index: self._value(sources[index].strip(), position, block, depth + 1),
            )
        return self._results[position]
