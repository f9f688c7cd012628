"""Slang sources and hand-assembled SPIR-V for the tests of shipping shaders."""

import struct

import pytest

from ptxwheel.spirv import Op, instructions
from ptxwheel_build.compile.slang import find_slang

needs_slang = pytest.mark.skipif(find_slang() is None, reason="slangpy is not installed")


def shader(body="x[0] = 1;", parameters="uniform int* x", lead="", name="k", threads="32, 1, 1"):
    return f'{lead}\n[shader("compute")] [numthreads({threads})]\nvoid {name}({parameters}) {{\n{body}\n}}\n'


def integers(bundle, module="k"):
    """The values of a shader's constants."""
    return {each[2] for op, each in instructions(bundle.spirv("vulkan1.2", module)) if op == Op.Constant}


def assembled(*declarations, version=(1, 5), model=5, interface=(), local_size=(8, 4, 2)):
    """A module whose entry point, main, does nothing. Ids below 10 are taken, and 5 is the type int."""

    def words(item):
        if isinstance(item, int):
            return [item & 0xFFFFFFFF]
        return struct.unpack(f"<{len(item) // 4 + 1}I", item.encode().ljust(len(item) // 4 * 4 + 4, b"\0"))

    program = [
        (17, 1),
        (14, 0, 1),
        (15, model, 1, "main", *interface),
        *([(16, 1, 17, *local_size)] if local_size else []),
        *(each for each in declarations if each[0] in (5, 6, 71, 72)),
        (19, 2),
        (33, 3, 2),
        (21, 5, 32, 1),
        *(each for each in declarations if each[0] not in (5, 6, 71, 72)),
        (54, 2, 1, 0, 3),
        (248, 4),
        (253,),
        (56,),
    ]
    code = [0x07230203, version[0] << 16 | version[1] << 8, 0, 100, 0]
    for opcode, *operands in program:
        flat = [word for operand in operands for word in words(operand)]
        code += [len(flat) + 1 << 16 | opcode, *flat]
    return struct.pack(f"<{len(code)}I", *code)
