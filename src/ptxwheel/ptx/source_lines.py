"""Which line of source each line of PTX came from, read from what `-lineinfo` adds."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple, Self

from ptxwheel.ptx.module import Directive, PtxModule
from ptxwheel.ptx.operands import integer_literal
from ptxwheel.ptx.statements import locations

# Whose code a file holds shows only in its path. A report prefers the author's, and then a library's.
_CUDA_HEADER = re.compile(
    r"""(^|/)(
        (crt|cooperative_groups|cuda/(std|__\w+)|include/c\+\+|ptxwheel)/.* | [^/.]+ | __\w+\.h
      | (cuda_(b?fp?\d+|awbarrier\w*|pipeline\w*|runtime|device_runtime_api) | sm_\d+_\w+ | curand_\w+
         | (device|math|vector|texture|surface)_(\w+_)?functions | cooperative_groups | math)\.h(pp)?
      | ptxwheel\.cuh
    )$""",
    re.VERBOSE,
)
_LIBRARY_HEADER = re.compile(r"(^|/)(cub|thrust|cutlass|cute|ATen|c10|torch/headeronly|triton/language)/")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class SourceLines(NamedTuple):
    """Runs of PTX lines, each from one of `starts` up to the next."""

    starts: list[int]
    places: list[tuple[Place, ...]]
    """The author's innermost line, and then the line of the function that it was inlined into, if any."""

    def at(self, line: int) -> tuple[Place, ...]:
        index = bisect.bisect_right(self.starts, line)
        return self.places[index - 1] if index else ()

    def runs(self) -> Iterator[tuple[range, tuple[Place, ...]]]:
        """The last run is always one with no place, so it needs no end."""
        return zip(itertools.starmap(range, itertools.pairwise(self.starts)), self.places, strict=False)

    @classmethod
    def of(cls, module: PtxModule, *, once_removed: bool = False) -> Self:
        """With `once_removed`, lines count as they will after each `.loc` has gone with its line."""
        found: dict[int, tuple[Place, ...]] = {}
        line, counted = 1, 0
        for position, places, is_directive in _changes(module):
            line += module.text.count("\n", counted, position)
            counted, found[line] = position, places
            line -= once_removed and is_directive
        runs = [next(same) for _, same in itertools.groupby(found.items(), lambda run: run[1])]
        return cls([start for start, _ in runs], [places for _, places in runs])

    def encode(self) -> bytes:
        """As docs/internals/formats.md describes."""
        files = {name: n for n, name in enumerate(sorted({p.file for each in self.places for p in each}))}
        steps = [after - before for before, after in itertools.pairwise([0, *self.starts])]
        places = [[n for file, line in each for n in (files[file], line)] for each in self.places]
        return json.dumps([list(files), steps, places], separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        files, steps, numbers, *_ = json.loads(data)
        runs = list(zip(map(int, steps), numbers, strict=True))
        return cls(
            list(itertools.accumulate(step for step, _ in runs)),
            [
                tuple(Place(str(files[n]), int(line)) for n, line in zip(each[::2], each[1::2], strict=True))
                for _, each in runs
            ],
        )


def _changes(module: PtxModule) -> Iterator[tuple[int, tuple[Place, ...], bool]]:
    """The position and places of each `.loc`, which is a directive, and of each function's end."""
    files = {integer_literal(each.arguments[0]): _path(each) for each in module.directives(".file")}
    ranks = {
        path: 2 if _CUDA_HEADER.search(path) else bool(_LIBRARY_HEADER.search(path))
        for path in files.values()
    }
    for function in module.functions if files else ():
        # A `.loc` names only its nearest caller, whose own `.loc` came earlier.
        chains: dict[tuple[int, ...] | None, tuple[Place, ...]] = {None: ()}

        def own(place: tuple[int, ...] | None) -> tuple[Place, ...]:
            return (Place(files[place[0]], place[1]),) if place and place[1] and place[0] in files else ()

        for place, caller, _, start, _ in locations(module, function):
            chain = own(place) + (chains.get(caller) or own(caller))
            if chain:
                chain = tuple(dict.fromkeys([min(chain, key=lambda each: ranks[each.file]), chain[-1]]))
            chains[place] = chain
            yield start, chain, True
        yield function.end, (), False


def _path(file: Directive) -> str:
    """Compilers write a backslash twice, and other bytes in octal. Some give the folder apart."""
    text = "/".join(each[1:-1] for each in file.arguments if each.startswith('"')).encode(errors="replace")
    plain = re.sub(rb"\\([0-3][0-7]{2})|\\\\?", lambda found: _unescaped(found[1]), text)
    return plain.decode(errors="replace")


def _unescaped(octal: bytes | None) -> bytes:
    return bytes([int(octal, 8)]) if octal else b"/"
