"""An attention kernel's registers, spills and main loop, from nvdisasm's listing of its cubin.

The main loop is the innermost one that takes exponentials. It is measured along its shortest way round that
does all of its loads, waits and products, which is the way of a tile that needs no mask.
"""

import functools
import re
import subprocess
import sys
from typing import NamedTuple

from ptxwheel.assemblers.wheels import find_in_wheels

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.MULTILINE)
# The assembler leaves some long loops by a CALL of a label.
_JUMP = re.compile(r"(@!?U?P\d )?(BRA|CALL(?=.*\.L_x_)|EXIT|RET|BPT\.TRAP)\b(.*?)(?:`\((\S+)\))?$")
_ESSENTIAL = re.compile(r"\b(HG?MMA|UTC\w*MMA|LDGSTS|LDTM|F2FP|REDG?|UBLKRED|UTMAREDG|SYNCS\.PHASECHK)")
_ROUNDS_PAIR = re.compile(r"F2FP\.B?F16")
_LEAST_EXPONENTIALS = 8  # an epilogue takes a few


class Loop(NamedTuple):
    instructions: list[str]

    @property
    def rounded_values(self):
        """A lane rounds each weight for the next product, and in a backward pass each score's gradient."""
        return 2 * sum(bool(_ROUNDS_PAIR.search(each)) for each in self.instructions)

    @property
    def cost(self):
        return len(self.instructions) / self.rounded_values


class MachineCode(NamedTuple):
    registers: int
    spilt_bytes: int
    """That the code stores to local memory, each store counted once."""
    main_loop: Loop | None


def read_cubin(path):
    """Each kernel's MachineCode, by its symbol."""
    program = next(find_in_wheels("nvidia/cu13/bin/nvdisasm"), None)
    if not program:
        sys.exit("This needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    listing = subprocess.run([program.path, path], capture_output=True, text=True, check=True).stdout
    registers = dict(
        re.findall(r"EIATTR_REGCOUNT.*?index@\((\S+)\)\s+\S+\s+\.word\s+(\w+)", listing, re.DOTALL)
    )
    found = {}
    for symbol, code in re.findall(r"^\.text\.(\S+):$(.*?)(?=^//-|\Z)", listing, re.MULTILINE | re.DOTALL):
        spilt = sum(int(bits or 32) // 8 for bits in re.findall(r"\bSTL(?:\.U?(\d+))?", code))
        found[symbol] = MachineCode(int(registers[symbol], 16), spilt, main_loop(code))
    return found


def main_loop(code):
    blocks, successors = _flow_graph(code)
    loops = _loops(successors)

    def exponentials(body):
        return sum("MUFU.EX2" in each for block in body for each in blocks[block])

    softmaxes = {head: body for head, body in loops.items() if exponentials(body) >= _LEAST_EXPONENTIALS}
    innermost = [head for head, body in softmaxes.items() if len(body & softmaxes.keys()) == 1]
    ways = [_shortest_way_round(head, loops, blocks, successors) for head in innermost]
    return min((way for way in ways if way.rounded_values), key=lambda way: way.cost, default=None)


def _flow_graph(code):
    """The basic blocks' instructions, and where each may go next."""
    blocks, labels = [[]], {}
    for label, instruction in _LINE.findall(code):
        if blocks[-1] and (label or _JUMP.match(blocks[-1][-1])):
            blocks.append([])
        if label:
            labels[label] = len(blocks) - 1
        else:
            blocks[-1].append(instruction)
    successors = []
    for index, block in enumerate(blocks):
        jump = _JUMP.match(block[-1]) if block else None
        goes_on = index + 1 < len(blocks) and (not jump or jump[1] or "," in jump[3])
        # BRA.DIV leads to a slow copy of the code, for a warp that has split.
        jumps = jump and jump[2] in ("BRA", "CALL") and not jump[3].startswith(".DIV")
        successors.append([index + 1] * bool(goes_on) + ([labels[jump[4]]] if jumps else []))
    return blocks, successors


def _loops(successors):
    """The blocks of each loop, by its first."""
    predecessors, backward_jumps = {0: []}, []
    path = {0: iter(successors[0])}  # of a depth-first search, with each block's untried successors
    while path:
        block = next(reversed(path))
        if (following := next(path[block], None)) is None:
            del path[block]
            continue
        if following in path:
            backward_jumps.append((block, following))
        elif following not in predecessors:
            path[following] = iter(successors[following])
        predecessors.setdefault(following, []).append(block)
    loops = {}
    for last, head in backward_jumps:
        body, waiting = loops.setdefault(head, {head}), [last]
        while waiting:
            if (block := waiting.pop()) not in body:
                body.add(block)
                waiting += predecessors[block]
    return loops


def _shortest_way_round(head, loops, blocks, successors):
    body = loops[head]
    inner = {each: loops[each] for each in body & loops.keys() - {head}}

    def rank(way):
        # An inner loop is a wait that failed or a slow way to load, so it is no reason to take a way.
        outer = [block for block in way if not any(block in each for each in inner.values())]
        essential = sum(bool(_ESSENTIAL.search(each)) for block in outer for each in blocks[block])
        return -essential, sum(len(blocks[block]) for block in way)

    @functools.cache
    def way_from(block):
        onward = [each for each in successors[block] if each in body and block not in inner.get(each, ())]
        rests = [() if each == head else way_from(each) for each in onward]
        return min(((block, *rest) for rest in rests if rest is not None), key=rank, default=None)

    for block in sorted(body, reverse=True):  # from the end, which keeps the recursion shallow
        way_from(block)
    return Loop([each for block in way_from(head) for each in blocks[block]])
