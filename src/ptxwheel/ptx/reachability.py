"""Works out for which values of the JIT-time constants each block of a function can run.

A register is known at some point if every write that can reach that point gives the same number. A branch on
a known predicate has one way out. That leaves other blocks unreachable, and so their writes no longer count.
"""

import bisect
import functools
import heapq
from collections import deque
from collections.abc import Callable, Mapping

from ptxwheel.ptx.diagrams import Diagram, Diagrams, Fork
from ptxwheel.ptx.flow import BasicBlock, FlowGraph, Write
from ptxwheel.ptx.folding import Value, literal, result_of
from ptxwheel.ptx.tokens import split_commas

FALLS_THROUGH = -1

# These bounds keep the time linear. Reaching one only leaves some dead code to the assembler.
_LONGEST_CHAIN = 40  # of instructions from a constant to a branch
_LONGEST_SEARCH = 96  # of edges, for the writes that reach a point
_MOST_ROUNDS = 8

_UNWRITTEN = 1 << 64  # no register holds this

_Reaching = Mapping[Write, Diagram]  # with the condition under which each does


class Reachability:
    """`placeholders` has the value of each identifier that stands for a constant."""

    def __init__(self, graph: FlowGraph, diagrams: Diagrams, placeholders: Mapping[str, Diagram]) -> None:
        self._graph, self._diagrams, self._placeholders = graph, diagrams, placeholders
        self.live: dict[BasicBlock, Diagram] = dict.fromkeys(graph.blocks, 1)
        self.way_out: dict[BasicBlock, Diagram] = {}
        """The index of a branch's one target, FALLS_THROUGH, or None where it is undecided."""
        self._exits: dict[BasicBlock, dict[BasicBlock, Diagram]] = {}  # of the blocks in `way_out`
        self._results: dict[int, Diagram] = {}  # by an instruction's position
        self._of_all_writes: dict[str, Diagram] = {}  # by register
        for _ in range(_MOST_ROUNDS):  # each relies only on what is already proved
            decided = dict(self.way_out)
            self.live = self._reachable()
            if self.way_out == decided:
                break
            self._results = {at: value for at, value in self._results.items() if type(value) is int}
            self._of_all_writes.clear()

    def _reachable(self) -> dict[BasicBlock, Diagram]:
        blocks, both, either = self._graph.blocks, self._diagrams.both, self._diagrams.either
        places = {block: place for place, block in enumerate(blocks)}
        live: dict[BasicBlock, Diagram] = dict.fromkeys(blocks, 0)
        visited: dict[BasicBlock, Diagram] = {}
        live[blocks[0]], waiting = 1, [0]
        while waiting:  # in the order of the text, in which most blocks follow all that lead to them
            block = blocks[heapq.heappop(waiting)]
            if block not in visited:
                self._decide(block)
            elif visited[block] == live[block]:
                continue
            visited[block] = live[block]
            exits = self._exits.get(block) or dict.fromkeys(
                filter(None, (*block.targets, block.following)), 1
            )
            for way, condition in exits.items():
                if (widened := either(live[way], both(live[block], condition))) != live[way]:
                    live[way] = widened
                    heapq.heappush(waiting, places[way])
        return live

    def _decide(self, block: BasicBlock) -> None:
        before, combine = self.way_out.get(block), self._diagrams.combine
        if not block.branch or type(before) is int:
            return
        guard, is_indexed = block.branch.guard, block.branch.opcode.startswith("brx")
        if guard:
            value = self._value(guard.removeprefix("!"), block.end, block, 0)
            way = combine(_way_by_guard, value, guard.startswith("!"), is_indexed)
        elif is_indexed:
            index = self._value(split_commas(block.branch.operands)[0].strip(), block.end, block, 0)
            way = combine(_way_by_index, index, len(block.targets))
        else:
            return
        if (way := combine(_first_known, before, way)) != before:
            self.way_out[block] = way
            exits = self._exits[block] = {}
            for number, target in (*enumerate(block.targets), (FALLS_THROUGH, block.following)):
                if target:
                    exits[target] = self._diagrams.either(exits.get(target, 0), combine(may_go, way, number))

    def _value(self, operand: str, position: int, block: BasicBlock, depth: int) -> Diagram:
        """An operand's value for the instruction that ends at `position`."""
        writes = self._graph.writes_to(operand)
        if not writes or depth > _LONGEST_CHAIN:
            return self._placeholders[operand] if operand in self._placeholders else literal(operand)
        # A read that no write reaches is undefined, so it may be taken to give the same as the others.
        if len(writes) == 1:
            return self._result(writes[0], depth)
        if (reaching := self._reaching(writes, position, block)) is not None:
            return self._agreed(reaching, depth)
        if operand not in self._of_all_writes:
            self._of_all_writes[operand] = None  # one that depends on itself is unknown
            self._of_all_writes[operand] = self._agreed({w: self.live[w.block] for w in writes}, depth)
        return self._of_all_writes[operand]

    def _agreed(self, writes: _Reaching, depth: int) -> Diagram:
        value: Diagram = _UNWRITTEN
        for write, condition in writes.items():
            if condition != 0 and value is not None:
                value = self._diagrams.combine(_agreement, value, condition, self._result(write, depth))
        return self._diagrams.combine(_if_written, value)

    def _reaching(self, writes: list[Write], position: int, block: BasicBlock) -> _Reaching | None:
        """The writes that may be the last before a position, or None if the search is too long."""

        def last_in(block: BasicBlock, before: int) -> Write | None:
            index = bisect.bisect_left(writes, before, key=lambda write: write.position)
            return writes[index - 1] if index and writes[index - 1].block is block else None

        if write := last_in(block, position):
            return {write: 1}
        both, either = self._diagrams.both, self._diagrams.either
        found: dict[Write, Diagram] = {}
        leads_here: dict[BasicBlock, Diagram] = {}
        waiting, edges = deque[tuple[BasicBlock, Diagram]]([(block, 1)]), 0
        while waiting:
            later, onward = waiting.popleft()
            if (edges := edges + len(later.sources)) > _LONGEST_SEARCH:
                return None
            for source in later.sources:
                goes = self._exits[source][later] if source in self._exits else 1
                before = leads_here.get(source, 0)
                if self.live[source] != 0 and (widened := either(before, both(onward, goes))) != before:
                    leads_here[source] = widened
                    if write := last_in(source, source.end + 1):
                        found[write] = both(widened, self.live[source])
                    else:
                        waiting.append((source, widened))
        return found

    def _result(self, write: Write, depth: int) -> Diagram:
        position, block, instruction = write
        if instruction is None:
            return None
        if position not in self._results:
            self._results[position] = None  # one that depends on itself is unknown
            sources = split_commas(instruction.operands)[1:]
            read: dict[int, Diagram] = {}

            def operand(index: int) -> Diagram:
                if index not in read:
                    read[index] = self._value(sources[index].strip(), position, block, depth + 1)
                return read[index]

            def plain(index: int) -> Value:
                return None if isinstance(value := operand(index), Fork) else value

            # Most results are unknown, and the first try reads only the operands that show it.
            result: Diagram = result_of(instruction.opcode, len(sources), plain)
            if result is None and Fork in map(type, read.values()):
                result = self._diagrams.combine(
                    _doing(instruction.opcode), *map(operand, range(len(sources)))
                )
            self._results[position] = result
        return self._results[position]


@functools.cache
def _doing(opcode: str) -> Callable[..., Value]:
    return lambda *values: result_of(opcode, len(values), values.__getitem__)


def may_go(way_out: Value, way: int) -> int:
    return int(way_out in (None, way))


def _way_by_guard(value: Value, is_negated: bool, is_indexed: bool) -> Value:
    if value is not None and bool(value) == is_negated:
        return FALLS_THROUGH
    return None if value is None or is_indexed else 0


def _way_by_index(index: Value, count: int) -> Value:
    return index if index is not None and 0 <= index < count else None


def _first_known(first: Value, second: Value) -> Value:
    return second if first is None else first


def _agreement(so_far: Value, reaches: int, result: Value) -> Value:
    return so_far if not reaches else result if so_far in (_UNWRITTEN, result) else None


def _if_written(value: Value) -> Value:
    return None if value == _UNWRITTEN else value
