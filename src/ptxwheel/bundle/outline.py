"""What a build works out about a body of PTX, so that a load has nothing to parse."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptxwheel.bundle.manifest import Constant
from ptxwheel.bundle.parts import SEAM, Part
from ptxwheel.ptx.constants import PREFIX
from ptxwheel.ptx.cuts import Choices, Cuts
from ptxwheel.ptx.dead_code import Seam, find_cuts, pieces
from ptxwheel.ptx.isolation import Isolator
from ptxwheel.ptx.module import Function, Item, PtxModule
from ptxwheel.ptx.register_trades import most_needed_at_entry
from ptxwheel.ptx.tokens import PtxSyntaxError


class Outline(NamedTuple):
    """It is plain JSON, for the build cache."""

    parts: list[tuple[int, str, list[Seam], Cuts | None]]
    """The end of each, its function's name, and how to cut it."""
    kernels: dict[str, list[int]]
    """The parts that a kernel needs, for those that can load without the others."""
    entry_registers: dict[str, int] | None
    """How many registers surely let each kernel that uses `setmaxnreg` run."""

    def divide(self, body: str) -> list[Part]:
        parts, start = [], 0
        for end, name, seams, cuts in self.parts:
            text = SEAM.join(map(str.encode, pieces(body, start, end, seams)))
            parts.append(Part(text, name, json.dumps(cuts or [], separators=(",", ":"))))
            start = end
        return parts


def choices_of(constants: Mapping[str, Constant]) -> Choices:
    used = sorted((name, each) for name, each in constants.items() if each.used)
    return {name: each.choices or (each.default, None) for name, each in used}


def outline_of(body: str, choices: Choices) -> Outline:
    try:
        module = PtxModule(body)
        entry_registers = most_needed_at_entry(module)
    except PtxSyntaxError:
        return Outline([(len(body), "", [], None)], {}, None)
    users = _kernels_by_item(module)
    outline = Outline([], defaultdict(list), entry_registers)
    groups = list(_groups(module.items, users)) or [[]]
    for items in groups:
        for symbol in users[items[0].start] if items else ():
            outline.kernels[symbol].append(len(outline.parts))
        end = len(body) if items is groups[-1] else items[-1].end
        function = next(filter(None, map(_defined, items)), None)
        has_constants = function and choices and body.find(PREFIX, function.start, function.end) >= 0
        seams, cuts = find_cuts(module, function, choices) if function and has_constants else ([], None)
        outline.parts.append((end, function.name if function else "", seams, cuts))
    return outline


def _kernels_by_item(module: PtxModule) -> defaultdict[int, list[str]]:
    """For the start of each item, the kernels that need it to load alone."""
    users: defaultdict[int, list[str]] = defaultdict(list)
    kernels = [function.name for function in module.functions if function.is_kernel]
    if len(kernels) > 1:
        isolator = Isolator(module.text)
        for symbol in kernels:
            for item in isolator.items_for(symbol) or ():
                users[item.start].append(symbol)
    return users


def _groups(items: list[Item], users: defaultdict[int, list[str]]) -> Iterator[list[Item]]:
    """Runs of items that the same kernels need, each up to the end of a function."""
    group: list[Item] = []
    for item in items:
        if group and (_defined(group[-1]) or users[item.start] != users[group[0].start]):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def _defined(item: Item) -> Function | None:
    return item if isinstance(item, Function) and item.is_defined else None
