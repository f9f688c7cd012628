"""Removes the code that JIT-time constants switch off.

An assembler removes it too, but only after parsing and analysing it, which can take two fifths of its time.

A register is known at some point if every write that can reach that point gives the same number. A branch on
a known predicate has one way out. That leaves other blocks unreachable, and so their writes no longer count.
"""

import bisect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from ptxwheel.ptx.flow import BasicBlock, FlowGraph, Write
from ptxwheel.ptx.folding import Value, literal, result_of
from ptxwheel.ptx.module import Edit, PtxModule
from ptxwheel.ptx.tokens import PtxSyntaxError, split_commas

# These bounds keep the time linear. Reaching one only leaves some dead code to the assembler.
_LONGEST_CHAIN = 40  # of instructions from a constant to a branch
_LONGEST_SEARCH = 96  # of edges, for the writes that reach a point
_MOST_ROUNDS = 8


def without_dead_code(text: str) -> str:
    """Each remaining line keeps its number. A function that is not fully understood is left as it is."""
    try:
        module = PtxModule(text)
    except PtxSyntaxError:
        return text
    edits: list[Edit] = []
    for function in module.functions:
        with suppress(PtxSyntaxError):
            edits += _edits(FlowGraph(module, function))
    return module.edited(edits, keep_lines=True)


def _edits(graph: FlowGraph) -> Iterator[Edit]:
    proof = _Reachability(graph)
    if not proof.only_way_out:
        return
    live = [block for block in graph.blocks if block in proof.live]
    next_live = dict(zip(live, [*live[1:], None], strict=True))
    for block in graph.blocks:
        if block not in proof.live:
            position = block.start
            for statement in block.kept:
                yield Edit(position, statement.start)
                position = statement.end
            yield Edit(position, block.end)
        elif block.branch and block in proof.only_way_out:
            way = proof.only_way_out[block]
            jump = f"bra.uni {way.label.name};" if way and way.label and way is not next_live[block] else ""
            yield Edit(block.branch.start, block.end, jump)


class _Reachability:
    def __init__(self, graph: FlowGraph) -> None:
        self._graph = graph
        self.live = set(graph.blocks)
        self.only_way_out: dict[BasicBlock, BasicBlock | None] = {}  # for each block whose branch is decided
        self._results: dict[int, Value] = {}  # by an instruction's position
        self._of_all_writes: dict[str, Value] = {}  # by register
        for _ in range(_MOST_ROUNDS):  # each relies only on what is already proved
            decided = len(self.only_way_out)
            self.live = self._reachable()
            if len(self.only_way_out) == decided:
                break
            self._results = {at: value for at, value in self._results.items() if value is not None}
            self._of_all_writes.clear()

    def _reachable(self) -> set[BasicBlock]:
        waiting = self._graph.blocks[:1]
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
        guard, is_indexed = block.branch.guard, block.branch.opcode.startswith("brx")
        if guard:
            value = self._value(guard.removeprefix("!"), block.end, block, 0)
            if value is not None and bool(value) == guard.startswith("!"):
                self.only_way_out[block] = block.following
            elif value is not None and not is_indexed:
                self.only_way_out[block] = block.targets[0]
        elif is_indexed:
            index = self._value(split_commas(block.branch.operands)[0].strip(), block.end, block, 0)
            if index is not None and 0 <= index < len(block.targets):
                self.only_way_out[block] = block.targets[index]

    def _value(self, operand: str, position: int, block: BasicBlock, depth: int) -> Value:
        """An operand's value for the instruction that ends at `position`."""
        writes = self._graph.writes_to(operand)
        if not writes or depth > _LONGEST_CHAIN:
            return literal(operand)
        # A read that no write reaches is undefined, so it may be taken to give the same as the others.
        reaching = writes if len(writes) == 1 else self._reaching(writes, position, block)
        if reaching is not None:
            return self._agreed(reaching, depth)
        if operand not in self._of_all_writes:
            self._of_all_writes[operand] = None  # one that depends on itself is unknown
            self._of_all_writes[operand] = self._agreed([w for w in writes if w.block in self.live], depth)
        return self._of_all_writes[operand]

    def _agreed(self, writes: list[Write], depth: int) -> Value:
        value = None
        for write in writes:
            result = self._result(write, depth)
            if result is None or value not in (None, result):
                return None
            value = result
        return value

    def _reaching(self, writes: list[Write], position: int, block: BasicBlock) -> list[Write] | None:
        """The writes that may be the last before a position, or None if the search is too long."""

        def last_in(block: BasicBlock, before: int) -> Write | None:
            index = bisect.bisect_left(writes, before, key=lambda write: write.position)
            return writes[index - 1] if index and writes[index - 1].block is block else None

        if write := last_in(block, position):
            return [write]
        found, seen, waiting, edges = [], set(), deque([block]), 0
        while waiting:
            later = waiting.popleft()
            if (edges := edges + len(later.sources)) > _LONGEST_SEARCH:
                return None
            for source in later.sources:
                leads_here = source in self.live and self.only_way_out.get(source, later) is later
                if leads_here and source not in seen:
                    seen.add(source)
                    if write := last_in(source, source.end + 1):
                        found.append(write)
                    else:
                        waiting.append(source)
        return found

    def _result(self, write: Write, depth: int) -> Value:
        position, block, instruction = write
        if instruction is None:
            return None
        if position not in self._results:
            self._results[position] = None  # one that depends on itself is unknown
            sources = split_commas(instruction.operands)[1:]
            self._results[position] = result_of(
                instruction.opcode,
                len(sources),
                lambda index: self._value(sources[index].strip(), position, block, depth + 1),
            )
        return self._results[position]
