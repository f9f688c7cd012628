"""Checks that a `setmaxnreg` kernel starts with the registers that its warpgroups then trade.

A warpgroup that asks for more registers waits until others have given them up. If the assembler has given the
block too few in all, it waits for ever.
"""

import struct
from collections.abc import Iterator

from ptxwheel import driver
from ptxwheel.bundle import ModuleInfo

_GRANULE = 8  # registers are allocated in multiples of this

_REGISTER_COUNT = 0x2F  # an attribute in a cubin's .nv.info section
_SET_MAX_REGISTERS = 0x9C8  # the low 12 bits of the machine instruction


class UnreadableCubinError(Exception):
    """It does not give a kernel's registers in the form that we know."""


def _needed_by(ptx: str) -> dict[str, int]:
    from ptxwheel.ptx.module import PtxModule  # a cache hit seldom gets here
    from ptxwheel.ptx.register_trades import needed_at_entry

    return needed_at_entry(PtxModule(ptx))


def why_it_would_hang(code: "bytes | driver.LoadedModule", info: ModuleInfo, ptx: str) -> str | None:
    """`code` is a cubin, or a module that the driver has compiled itself."""
    needs = _needed_by(ptx)
    try:
        short = traders_in(code, needs) if isinstance(code, bytes) else _short_in_driver(code, info, needs)
    except UnreadableCubinError:
        return "its cubin has an unknown form, so nothing shows that setmaxnreg would not hang"
    for symbol, count in short.items():
        return (
            f"it gives {symbol} {count} registers, and setmaxnreg would hang with fewer than {needs[symbol]}"
        )
    return None


def _short_in_driver(
    loaded: "driver.LoadedModule", info: ModuleInfo, needs: dict[str, int]
) -> dict[str, int]:
    """The driver keeps its code, so whether it ignored the instruction is judged by the build's own count."""
    short = {}
    for function in info.functions.values():
        if needed := min(needs.get(function.symbol, 0), function.registers or 0):
            count = loaded.entry(function.symbol, (), 0).registers()
            if _is_too_few(count, needed):
                short[function.symbol] = count
    return short


def _is_too_few(registers: int, needed: int) -> bool:
    return -(-registers // _GRANULE) * _GRANULE < needed


def traders_in(cubin: bytes, fewer_than: dict[str, int]) -> dict[str, int]:
    """The register counts of those kernels that start with too few, and do have the instruction."""
    try:
        sections = _sections(cubin)
        counts = dict(_register_counts(sections))
        return {
            symbol: counts[symbol]
            for symbol, needed in fewer_than.items()
            if _is_too_few(counts[symbol], needed) and _has_trade(sections[f".text.{symbol}"])
        }
    except (struct.error, LookupError, ValueError) as error:
        raise UnreadableCubinError from error


def _has_trade(code: bytes) -> bool:
    return any(word & 0xFFF == _SET_MAX_REGISTERS for (word,) in struct.iter_unpack("<H14x", code))


def _name_at(strings: bytes, start: int) -> str:
    return strings[start : strings.index(0, start)].decode()


def _sections(cubin: bytes) -> dict[str, bytes]:
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", cubin, 40)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    contents = [cubin[start : start + length] for _, start, length in headers]
    return {
        _name_at(contents[names_index], header[0]): data
        for header, data in zip(headers, contents, strict=True)
    }


def _register_counts(sections: dict[str, bytes]) -> Iterator[tuple[str, int]]:
    attributes, position = sections[".nv.info"], 0
    while position < len(attributes):
        form, attribute, length = struct.unpack_from("<BBH", attributes, position)
        if attribute == _REGISTER_COUNT:
            index, count = struct.unpack_from("<II", attributes, position + 4)
            (name,) = struct.unpack_from("<I", sections[".symtab"], 24 * index)
            yield _name_at(sections[".strtab"], name), count
        position += 4 + (length if form == 4 else 0)
