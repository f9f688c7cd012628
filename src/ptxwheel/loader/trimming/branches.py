"""Removes the code that JIT-time constants switch off.

An assembler removes it too, but only after parsing and analysing it, which can take two fifths of its time.
"""

from collections.abc import Iterator
from contextlib import suppress

from ptxwheel.loader.trimming.blocks import BasicBlock, FunctionBody
from ptxwheel.loader.trimming.outline import Edit, UnfamiliarPtxError, outline, replaced
from ptxwheel.loader.trimming.reachability import Reachability

_COMPILERS_LABEL = "$L__BB"  # only branches and jump tables name these


def without_dead_branches(text: str) -> str:
    edits: list[Edit] = []
    with suppress(UnfamiliarPtxError):
        for item in outline(text):
            if item.body < item.end:
                with suppress(UnfamiliarPtxError):
                    edits += _edits(FunctionBody(text, item))
    return replaced(text, edits)


def _edits(function: FunctionBody) -> Iterator[Edit]:
    proof = Reachability(function)
    if not proof.only_way_out:
        return
    live = [block for block in function.blocks if block in proof.live]
    jumps: dict[
        BasicBlock, BasicBlock | None
    ] = {}  # for each decided branch: where it still has to jump, if anywhere
    named = {label for table in function.jump_tables.values() for label in table}
    for block, next_live in zip(live, [*live[1:], None], strict=True):
        targets = block.targets
        if block in proof.only_way_out:
            way = jumps[block] = None if proof.only_way_out[block] is next_live else proof.only_way_out[block]
            targets = (way,) if way else ()
        named.update(map(_label, targets))

    for block in function.blocks:
        label = _label(block)
        keeps_label = block.label and (label in named or not label.startswith(_COMPILERS_LABEL))
        position = block.label.end() if block.label and keeps_label else block.start
        if block not in proof.live:
            for start, end in block.kept:
                yield position, start, ""
                position = end
            yield position, block.end, ""
            continue
        if block.label and not keeps_label:
            yield block.start, block.label.end(), ""
        if block.branch and block in jumps:
            way = jumps[block]
            yield block.branch.start("instruction"), block.end, f"bra.uni {_label(way)};" if way else ""


def _label(block: BasicBlock) -> str:
    return block.label["label"] if block.label else ""
