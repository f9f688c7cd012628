"""Finds the code that JIT-time constants switch off.

An assembler removes it too, but only after parsing and analysing it, which can take two fifths of its time.
A build finds it for every combination of the constants at once, and a load then only applies the `Cuts`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptxwheel.ptx.constants import PREFIX
from ptxwheel.ptx.cuts import Choices, Cuts
from ptxwheel.ptx.diagrams import Diagram, Diagrams, Fork, TooManyCombinationsError
from ptxwheel.ptx.flow import BasicBlock, FlowGraph
from ptxwheel.ptx.folding import Value
from ptxwheel.ptx.module import Edit, Function, PtxModule
from ptxwheel.ptx.reachability import Reachability, may_go
from ptxwheel.ptx.statements import BodyDirective
from ptxwheel.ptx.tokens import PtxSyntaxError

Seam = tuple[int, str]
"""Where a piece starts, and its text if the original lacks it."""


class _Start(NamedTuple):
    position: int
    condition: Diagram
    inserted: str = ""


def without_dead_code(text: str) -> str:
    """For PTX whose constants have been put in. Each remaining line keeps its number."""
    try:
        module = PtxModule(text)
    except PtxSyntaxError:
        return text
    edits = []
    for function in module.functions:
        seams, cuts = find_cuts(module, function, {})
        live = cuts.apply(pieces(text, function.start, function.end, seams), {})
        edits.append(Edit(function.start, function.end, live))
    return module.edited(edits)


def pieces(text: str, start: int, end: int, seams: Sequence[Seam]) -> list[str]:
    bounds = itertools.pairwise([(start, ""), *seams, (end, "")])
    return [inserted or text[first:last] for (first, inserted), (last, _) in bounds]


def find_cuts(module: PtxModule, function: Function, choices: Choices) -> tuple[list[Seam], Cuts]:
    """A function that is not fully understood stays in one piece."""
    diagrams = Diagrams()
    placeholders = {
        PREFIX + name: diagrams.fork(number, tuple(values))
        for number, (name, values) in enumerate(choices.items())
    }
    try:
        graph = FlowGraph(module, function)
        proof = Reachability(graph, diagrams, placeholders)
        starts = list(_starts(module, graph, proof, diagrams))
    except PtxSyntaxError:
        return [], Cuts()
    except (TooManyCombinationsError, RecursionError):
        return [], Cuts(
            dict.fromkeys(choices, (None,))
        )  # it foresees no value, so each load looks for itself
    needed = [_Start(function.start, 1)]
    for start, following in itertools.pairwise(
        [*starts, _Start(function.end - 1, 1), _Start(function.end, 1)]
    ):
        is_empty = start.position == following.position
        if start.inserted or needed[-1].inserted or not (is_empty or start.condition == needed[-1].condition):
            needed.append(start)
    forks: dict[Fork, list[int]] = {}
    numbers: dict[Diagram, int] = {0: 0, 1: 1}

    def number(condition: Diagram) -> int:
        if isinstance(condition, Fork) and condition not in numbers:
            forks[condition] = [condition.constant, *map(number, condition.ways)]
            numbers[condition] = len(numbers)
        return numbers[condition]

    conditions = [~number(each.condition) if each.inserted else number(each.condition) for each in needed]
    seams = [(each.position, each.inserted) for each in needed[1:]]
    return seams, Cuts(choices, list(forks.values()), conditions)


def _starts(module: PtxModule, graph: FlowGraph, proof: Reachability, diagrams: Diagrams) -> Iterator[_Start]:
    """Where the condition for keeping the text changes, in order."""
    if not proof.way_out:
        return
    # A label goes with its block if only plain branches name it. Debug sections may name any.
    targets = {target for block in graph.blocks for target in block.targets if not _has_directive(target)}
    plain = set() if module.directives(".section") else targets - graph.in_jump_tables()
    for block in graph.blocks:
        live = proof.live[block]
        yield _Start(block.start, live)
        for statement in block.kept:
            if not (statement is block.label and block in plain):
                yield _Start(statement.start, 1)
                yield _Start(statement.end, live)
        if (branch := block.branch) and (way_out := proof.way_out.get(block)) is not None:
            undecided = diagrams.both(live, diagrams.combine(_is, way_out, None))
            if branch.opcode.startswith("brx"):
                for index, target in enumerate(block.targets):
                    taken = diagrams.both(live, diagrams.combine(_is, way_out, index))
                    if taken != 0 and target.label:
                        yield _Start(branch.start, taken, f"bra.uni {target.label.name};")
                yield _Start(branch.start, undecided)
            else:  # a branch that is always taken loses only its guard
                yield _Start(branch.start, undecided)
                opcode = module.code.rindex("bra", branch.start, branch.end - 1 - len(branch.operands))
                yield _Start(opcode, diagrams.both(live, diagrams.combine(may_go, way_out, 0)))


def _has_directive(block: BasicBlock) -> bool:
    """Its label may then be the directive's name."""
    return any(isinstance(statement, BodyDirective) for statement in block.kept)


def _is(way_out: Value, way: Value) -> int:
    return int(way_out == way)
