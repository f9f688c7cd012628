"""Reads what the tests need to know from a cubin: its GPU, and how often a few instructions occur."""

import struct
from typing import NamedTuple

# The low 12 bits of sm_90's 128-bit instructions, as `nvdisasm -hex` shows them.
_USETMAXREG = {0x9C8}
_HGMMA = {0x9F0, 0xDF0}
_LOCAL_LOAD_OR_STORE = {0x983, 0x387}
_WARPGROUP = 0x9C5
_IS_WAIT = 1 << 47  # WARPGROUP.DEPBAR, not WARPGROUP.ARRIVE


class HopperCode(NamedTuple):
    setmaxnreg: int
    wgmma: int
    wgmma_waits: int
    local_accesses: int

    @property
    def is_serialised(self):
        """Whether the assembler has put a wait after every single product."""
        return self.wgmma_waits >= self.wgmma


def architecture(cubin):
    """80 for sm_80, and 90 for sm_90a."""
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return (flags >> 8 if cubin[8] >= 8 else flags) & 0xFF


def _sections(cubin):
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", cubin, 40)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    names = cubin[headers[names_index][1] :]
    return {names[at : names.index(0, at)].decode(): cubin[start : start + n] for at, start, n in headers}


def hopper_code(cubin):
    code = b"".join(data for name, data in _sections(cubin).items() if name.startswith(".text."))
    words = [word for (word,) in struct.iter_unpack("<Q8x", code)]

    def count(opcodes):
        return sum(word & 0xFFF in opcodes for word in words)

    waits = sum(word & 0xFFF == _WARPGROUP and bool(word & _IS_WAIT) for word in words)
    return HopperCode(count(_USETMAXREG), count(_HGMMA), waits, count(_LOCAL_LOAD_OR_STORE))


def machine_code(cubin):
    """Each function's instructions, by its symbol."""
    return {name[6:]: data for name, data in _sections(cubin).items() if name.startswith(".text.")}


def kernels_in(cubin):
    parameters = ".nv.constant0."  # which only a kernel has
    return {name.removeprefix(parameters) for name in _sections(cubin) if name.startswith(parameters)}
