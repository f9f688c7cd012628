"""Removes one wait or fence at a time from correct PTX, to see whether the CPU device notices."""

from ptxwheel import KernelFault
from ptxwheel.ptx.module import Edit, PtxModule
from ptxwheel.ptx.statements import Instruction, statements


def faults_without(opcode, ptx, run):
    """For each instruction that starts with `opcode`, the kind of fault of `run(ptx without it)`, or None."""
    module, kinds = PtxModule(ptx), []
    for each in (each for function in module.functions for each in statements(module, function)):
        if isinstance(each, Instruction) and each.opcode.startswith(opcode):
            succeeds = f"setp.eq.u32 {each.operands.split(',')[0]}, 0, 0;" if "try_wait" in opcode else ""
            try:
                run(module.edited([Edit(each.start, each.end, succeeds)]))
                kinds.append(None)
            except KernelFault as fault:
                kinds.append(fault.kind)
    return kinds
