"""Moves line information out of compiled PTX, into a table that only the CPU device's reports read.

What remains is the code that a compile without `-lineinfo` gives, so no GPU and no cache key sees the table.
"""

from pathlib import PureWindowsPath

from ptxwheel.ptx.module import Directive, Edit, PtxModule
from ptxwheel.ptx.source_lines import Place, SourceLines
from ptxwheel.ptx.statements import locations

OPTION = "-lineinfo"
_HEADER_LINES = 2  # `.version` and `.target`, which a body lacks


def split_off_lines(body: str) -> tuple[str, bytes]:
    """The body without its line information, and the table."""
    module = PtxModule(body)
    directives = [each for function in module.functions for each in locations(module, function)]
    lines = [Edit(body.rfind("\n", 0, each.start), each.end) for each in directives]
    is_alone = all(
        not body[line.start : each.start].strip() and body.startswith("\n", each.end)
        for line, each in zip(lines, directives, strict=True)
    )
    if not (directives and is_alone):  # inline assembly may have its own
        return body, b""
    starts, places = SourceLines.of(module, once_removed=True)
    table = SourceLines(
        [start + _HEADER_LINES for start in starts], [tuple(map(_portable, each)) for each in places]
    )
    # The files and the names of inlined functions follow the last function.
    for item in module.items:
        if isinstance(item, Directive) and (item.name == ".file" or item.arguments == (".debug_str",)):
            start = body.rfind("\n", 0, item.start)
            is_last = item.start > module.functions[-1].start and not body[start : item.start].strip()
            lines.append(Edit(start, item.end) if is_last else Edit(item.start, item.end, _gap(body, item)))
    # A compiler ends with a blank line, unless it has listed inlined functions.
    return module.edited(sorted(lines)).rstrip() + "\n\n", table.encode()


def _gap(body: str, item: Directive) -> str:
    return "\n" * body.count("\n", item.start, item.end)


def _portable(place: Place) -> Place:
    """A path that is still absolute is one of the host compiler's headers."""
    path = PureWindowsPath(place.file)
    return place._replace(file=path.name) if path.root else place
