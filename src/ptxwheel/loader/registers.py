"""Checks that a `setmaxnreg` kernel starts with the registers that its warpgroups then trade.

A warpgroup that asks for more registers waits until others have given them up. If the assembler has given the
block too few in all, it waits for ever.
"""

import itertools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from ptxwheel import driver
from ptxwheel.launch.module import Module

_REGISTER_FILE = 65536
_WARPGROUP = 128
_GRANULE = 8  # registers are allocated in multiples of this

_REGISTER_COUNT = 0x2F  # an attribute in a cubin's .nv.info section
_SET_MAX_REGISTERS = 0x9C8  # the low 12 bits of the machine instruction


def why_it_would_hang(module: Module, ptx: str) -> str | None:
    needs = needed_at_entry(ptx)
    short = traders_in(module.cubin, needs) if module.cubin else _short_in_driver(module, needs)
    for symbol, count in short.items():
        return (
            f"it gives {symbol} {count} registers, and setmaxnreg would hang with fewer than {needs[symbol]}"
        )
    return None


def _short_in_driver(module: Module, needs: dict[str, int]) -> dict[str, int]:
    """The driver keeps its code, so whether it ignored the instruction is judged by the build's own count."""
    loaded, short = module.load(), {}
    assert isinstance(loaded, driver.LoadedModule)
    for function in module.info.functions.values():
        if needed := min(needs.get(function.symbol, 0), function.registers):
            count = loaded.entry(function.symbol, (), 0).registers()
            if _is_too_few(count, needed):
                short[function.symbol] = count
    return short


def needed_at_entry(ptx: str) -> dict[str, int]:
    """For each kernel that trades registers, how many a thread must start with."""
    needs = {}
    for kernel in ptx.split(".entry")[1:]:
        head = kernel.partition("{")[0]
        threads = math.prod(_directive(head, "maxntid|reqntid"))
        most, blocks = _directive(head, "maxnreg"), _directive(head, "minnctapersm")
        if threads < 2 * _WARPGROUP or not (most or blocks):
            continue  # an assembler then ignores the instruction
        groups = -(-threads // _WARPGROUP)
        budget = most[0] if most else _REGISTER_FILE // (_WARPGROUP * groups * max(blocks[0], 1))
        raised, lowered = (
            {int(count) for count in re.findall(rf"setmaxnreg\.{way}\S*\s+(\d{{1,3}})\b", kernel)}
            for way in ("inc", "dec")
        )
        # PTX does not say how many warpgroups go each way. An author gives away all that the budget allows.
        totals = (
            takers * high + (groups - takers) * low
            for takers, high, low in itertools.product(range(1, min(groups, 8)), raised, lowered)
        )
        if total := max(
            (each for each in totals if each <= budget // _GRANULE * _GRANULE * groups), default=0
        ):
            needs[re.split(r"[\s(]", head.strip())[0]] = -(-total // groups)
    return needs


def _directive(head: str, names: str) -> list[int]:
    match = re.search(rf"\.(?:{names})\s+([\d,\s]+)", head)
    return [int(number) for number in re.findall(r"\d{1,9}", match[1])] if match else []


def _is_too_few(registers: int, needed: int) -> bool:
    return -(-registers // _GRANULE) * _GRANULE < needed


def traders_in(cubin: bytes, fewer_than: dict[str, int]) -> dict[str, int]:
    """The register counts of those kernels that start with too few, and do have the instruction."""
    found = {}
    with suppress(struct.error, LookupError, ValueError):  # the driver will judge a cubin that we cannot read
        sections = _sections(cubin)
        for symbol, count in _register_counts(sections):
            if _is_too_few(count, fewer_than.get(symbol, 0)) and any(
                word & 0xFFF == _SET_MAX_REGISTERS
                for (word,) in struct.iter_unpack("<H14x", sections[f".text.{symbol}"])
            ):
                found[symbol] = count
    return found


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
