"""Checks the removal of dead code on PTX that has no JIT-time constants, by making its integers constant."""

import numpy as np

from ptxwheel import load_ptx
from ptxwheel.ptx.dead_code import without_dead_code
from ptxwheel.ptx.module import Edit, PtxModule
from ptxwheel.ptx.operands import parse_operand
from ptxwheel.ptx.statements import Instruction, statements
from tests.support.cpu_programs import aligned_copy


def specialised(ptx, symbol, arguments):
    """Each load of a 32-bit integer argument becomes a move of its value."""
    module = PtxModule(ptx)
    (kernel,) = (each for each in module.functions if each.name == symbol)
    names = (each.declarators[0].name for each in kernel.parameters)
    values = {name: value for name, value in zip(names, arguments, strict=False) if isinstance(value, int)}
    edits = []
    for each in statements(module, kernel):
        if isinstance(each, Instruction) and each.opcode.startswith("ld.param") and each.opcode[-2:] == "32":
            register, address = each.operands.rsplit(",", 1)
            if (name := parse_operand(address).parts[0].name) in values:
                edits.append(Edit(each.start, each.end, f"mov.b32 {register}, {values[name]};"))
    return module.edited(edits)


def run_beside_its_cut(ptx, symbol, arguments, scratch=(), **launch):
    """Runs the PTX, and its specialised and cut form on copies. Returns how many branches the cut removed."""
    cut = without_dead_code(specialised(ptx, symbol, arguments))
    copies = [aligned_copy(each) if isinstance(each, np.ndarray) else each for each in arguments]
    load_ptx(ptx, device="cpu").function(symbol)(*arguments, *scratch, **launch)
    load_ptx(cut, device="cpu").function(symbol)(*copies, *scratch, **launch)
    for original, copy in zip(arguments, copies, strict=True):
        assert np.asarray(original).tobytes() == np.asarray(copy).tobytes()
    return _guarded_branches(ptx) - _guarded_branches(cut)


def _guarded_branches(ptx):
    module = PtxModule(ptx)
    every = (each for function in module.functions for each in statements(module, function))
    return sum(
        isinstance(each, Instruction) and each.opcode[:3] == "bra" and each.guard != "" for each in every
    )
