"""The bytes of a decoded module: a JSON record for Python, then 64-bit words for core/module/image.cpp."""

import json
import struct
import zlib
from array import array
from typing import TYPE_CHECKING

from ptxwheel.cpu.decoder.program import Program, Space

if TYPE_CHECKING:
    from ptxwheel.ptx.source_lines import SourceLines

MAGIC = b"PTXWCPU\0"
_LENGTH = struct.Struct("<I")


def _add_bytes(words: "array[int]", data: bytes) -> None:
    words.append(len(data))
    words.frombytes(data + bytes(-len(data) % 8))


def encode(program: Program) -> bytes:
    words = array("q", [len(program.strings)])
    for text in program.strings:
        _add_bytes(words, text.encode())
    numbers = [len(program.operands)]
    for tag, value, extra, parts in program.operands:
        numbers += (tag, value, extra, len(parts), *parts)
    words.fromlist(numbers)

    words.append(len(program.variables))
    for variable in program.variables:
        _add_bytes(words, variable.name.encode())
        words.extend((variable.space, variable.size, variable.alignment, variable.function, variable.dynamic))
        _add_bytes(words, variable.initial)
        words.append(len(variable.relocations))
        for relocation in variable.relocations:
            words.extend(relocation)

    words.append(len(program.functions))
    for function in program.functions:
        _add_bytes(words, function.name.encode())
        words.extend((function.is_kernel, function.defined, function.most_threads))
        words.extend((*function.required_block, *function.required_cluster))
        for items in (function.parameters, function.results, function.register_bits):
            words.fromlist([len(items), *items])
        words.fromlist([function.count, *function.code])

    record = json.dumps(
        {
            "target": program.target,
            "source_lines": program.source_lines.decode(),
            "refusals": program.refusals,
            "globals": [each.name for each in program.variables if each.space == Space.GLOBAL],
        }
    )
    return MAGIC + zlib.compress(_LENGTH.pack(len(record)) + record.encode() + words.tobytes(), 1)


class Image:
    def __init__(self, data: bytes) -> None:
        body = zlib.decompress(data[len(MAGIC) :])
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        record = json.loads(body[_LENGTH.size : end])
        self.target: str = record["target"]
        self._source_lines: str = record["source_lines"]
        self.refusals = {int(line): str(what) for line, what in record["refusals"].items()}
        self.global_variables: list[str] = record["globals"]
        self.words = body[end:]

    def source_lines(self) -> "SourceLines":
        """What the PTX itself says, under `-lineinfo`."""
        from ptxwheel.ptx.source_lines import SourceLines  # an image from the cache needs no parser

        return SourceLines.decode(self._source_lines.encode())
