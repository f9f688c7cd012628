"""Takes this machine's paths out of compiled PTX, so that a wheel is the same wherever it is built."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.module import Directive, Edit, PtxModule
from ptxwheel.ptx.operands import integer_literal
from ptxwheel.ptx.tokens import placed_names, split_commas
from ptxwheel_build.compile.compiler import unescaped
from ptxwheel_build.compile.ptx import reading_compiled


def without_local_paths(ptx: str, folders: Iterable[Path]) -> str:
    """`assert` and line information name files by where they are, under one of `folders`."""
    prefixes = sorted((os.fsencode(f"{folder.as_posix()}/") for folder in folders), key=len, reverse=True)
    with reading_compiled(ptx) as module:
        return module.edited(_shortenings(module, prefixes))


def without_path_hash(ptx: str, main_file: str) -> str:
    """nvcc puts a hash of the main file's path in internal names, and its comments repeat those names."""
    hashed = re.compile(rf"_[0-9a-f]{{8}}(?=_{len(main_file)}_{main_file.replace('.', '_')})")
    with reading_compiled(ptx) as module:
        names = placed_names(ptx, 0, len(ptx))
        return module.edited(Edit(*name.span(), hashed.sub("_00000000", name[0])) for name in names)


def _shortenings(module: PtxModule, prefixes: list[bytes]) -> Iterator[Edit]:
    def shortened(path: bytes) -> bytes:
        posix = posixpath.normpath(path.replace(os.sep.encode(), b"/"))  # nvcc has "bin/..//include"
        return next((posix.removeprefix(prefix) for prefix in prefixes if posix.startswith(prefix)), path)

    for item in module.items:
        if isinstance(item, Directive) and item.name == ".file":
            # The file's time and size, which may follow its name, go too.
            path = shortened(unescaped(item.arguments[1][1:-1]))
            escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % ord(byte[0]), path).decode()
            yield Edit(module.code.index('"', item.start), item.end, f'"{escaped}"')
        elif isinstance(item, Declaration) and (text := _string_literal(item)) != (short := shortened(text)):
            name, numbers = item.declarators[0].name, ", ".join(map(str, short))
            yield Edit(item.declarators[0].start, item.end, f"{name}[{len(short) + 1}] = {{{numbers}}};")


def _string_literal(variable: Declaration) -> bytes:
    """Empty for any other variable."""
    (first, *others) = variable.declarators
    if others or variable.type != ".b8" or not first.name.startswith("$str"):
        return b""
    return bytes(integer_literal(number.strip()) or 0 for number in split_commas(first.initial.strip()[1:-1]))
