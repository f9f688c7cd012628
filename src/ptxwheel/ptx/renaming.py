"""Renames a module's functions and variables, and renumbers its source files, so that it can join others."""

from collections.abc import Iterator, Mapping

from ptxwheel.ptx.declarations import Declaration, place_in_range, read_literal
from ptxwheel.ptx.module import Directive, Edit, Function, PtxModule
from ptxwheel.ptx.statements import BodyDirective, Brace, Instruction, Label, Location, statements
from ptxwheel.ptx.tokens import Tokens, placed_names


def section_labels(module: PtxModule) -> list[str]:
    """The labels that debug sections define. They share one namespace with functions and variables."""
    return [
        name[0]
        for section in module.directives(".section")
        for name in placed_names(module.code, section.start, section.end)
        if Tokens(module.code, name.end()).next == ":"
    ]


def renamed(module: PtxModule, names: Mapping[str, str], files_before: int) -> str:
    """The text with new `names`, and with `files_before` added to the number of each source file.

    A label, register or parameter that hides one of the names gets the new name too, and so still hides it.
    """
    return module.edited(_Renamer(module, names, files_before).edits())


class _Renamer:
    def __init__(self, module: PtxModule, names: Mapping[str, str], files_before: int) -> None:
        self._module, self._names, self._files_before = module, names, files_before
        self._ranges: list[dict[str, int]] = [{}]  # of registers, as each open scope sees them

    def edits(self) -> Iterator[Edit]:
        for item in self._module.items:
            if isinstance(item, Function):
                yield from self._in_function(item)
            elif isinstance(item, Declaration):
                yield from self._in_declaration(item)
            elif item.name == ".file":
                yield self._file(item)
            elif item.name in (".section", ".alias"):
                yield from self._in_span(item.start, item.end)

    def _in_function(self, function: Function) -> Iterator[Edit]:
        yield from self._in_span(function.start, function.body)
        self._ranges.append({})
        for each in statements(self._module, function) if function.is_defined else ():
            if isinstance(each, Instruction):
                if each.guard:
                    yield from self._in_span(each.start, each.end, at_most=1)
                yield from self._in_span(each.end - 1 - len(each.operands), each.end)
            elif isinstance(each, Label | BodyDirective):
                yield from self._in_span(each.start, each.end)
            elif isinstance(each, Declaration):
                yield from self._in_declaration(each)
            elif isinstance(each, Location):
                yield Edit(each.start, each.end, self._location(each))
            elif isinstance(each, Brace):
                self._ranges[-1:] = [self._ranges[-1], {**self._ranges[-1]}] if each.opens else []
        self._ranges.pop()

    def _in_declaration(self, declaration: Declaration) -> Iterator[Edit]:
        ranges = {each.start: each for each in declaration.declarators if each.range_size is not None}
        edits = self._in_span(declaration.start, declaration.end)
        yield from (edit for edit in edits if edit.start not in ranges)
        self._ranges[-1].update((each.name, each.range_size or 0) for each in ranges.values())

    def _in_span(self, start: int, end: int, at_most: int | None = None) -> Iterator[Edit]:
        code = self._module.code
        for match in list(placed_names(code, start, end))[:at_most]:
            if (name := match[0]) in self._names:
                prefix, number = place_in_range(name)
                is_register = number is not None and number < self._ranges[-1].get(prefix, 0)
                is_operator = name == "generic" and Tokens(code, match.end()).next == "("
                if not (is_register or is_operator):
                    yield Edit(*match.span(), self._names[name])

    def _file(self, directive: Directive) -> Edit:
        tokens = Tokens(self._module.code, directive.start)
        tokens.take()
        start, number = tokens.start, read_literal(tokens)
        return Edit(start, tokens.position, str(number + self._files_before))

    def _location(self, location: Location) -> str:
        def place(file: int, line: int, column: int) -> str:
            return f"{file + self._files_before} {line} {column}"

        text = f".loc\t{place(*location.place)}"
        if location.inlined_at:
            label, plus, offset = location.function_name.partition("+")
            function = self._names.get(label.strip(), label) + plus + offset
            text += f", function_name {function}, inlined_at {place(*location.inlined_at)}"
        return text
