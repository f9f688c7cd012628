"""The bytes of a decoded module: a JSON record for Python, then 64-bit words for core/module/image.cpp."""

import bisect
import json
import struct
import zlib
from array import array

from ptxwheel.cpu.decoder.program import Program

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

    record = json.dumps({"target": program.target, "files": program.files, "locations": program.locations})
    return MAGIC + zlib.compress(_LENGTH.pack(len(record)) + record.encode() + words.tobytes(), 1)


class Image:
    def __init__(self, data: bytes) -> None:
        body = zlib.decompress(data[len(MAGIC) :])
        end = _LENGTH.size + _LENGTH.unpack_from(body)[0]
        record = json.loads(body[_LENGTH.size : end])
        self.target: str = record["target"]
        self._files: dict[str, str] = record["files"]
        self._locations: list[list[int]] = record["locations"]
        self.words = body[end:]

    def sources(self, line: int) -> list[str]:
        """Under `-lineinfo`, the "file:line" behind a line of the PTX, then where that was inlined."""
        index = bisect.bisect_right(self._locations, line, key=lambda location: location[0])
        if not index:
            return []
        _, *places = self._locations[index - 1]
        named = (f"{self._files.get(str(file), '?')}:{row}" for file, row in (places[:2], places[2:]) if row)
        return list(dict.fromkeys(named))
