"""Splits PTX into statements, and follows its functions and blocks."""

import math
import re

from ptxwheel.cpu.decoder import literals
from ptxwheel.cpu.decoder.declarations import declare
from ptxwheel.cpu.decoder.program import Function, Operand, Program, Space, StatementError, Tag, excerpt
from ptxwheel.cpu.decoder.scope import NAME, Scope, split_commas

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*+(?:
        (?P<label>{NAME})\s*:(?!:)
      | (?:@\s*(?P<guard>!?\s*{NAME})\s+)? (?P<opcode>[a-z][\w.:]*+) (?P<operands>[^;]*+);
      | (?P<brace>[{{}}])
      | \.(?P<setting>version|target|address_size|file|loc)\b (?P<words>[^\n]*+)
      | (?P<section>\.section\b[^{{;]*+\{{[^}}]*+\}})
      | (?P<header>(?:\.(?:visible|extern|weak)\s+)*\.(?:entry|func)\b[^{{;]*+)
      | (?P<directive>\.(?:"[^"\n]*+"|[^;"]++)*+|);
    )""",
    re.VERBOSE | re.ASCII,
)
_HEADER = re.compile(
    rf"[^(]*?\.(entry|func)\s*(?:\.attribute\s*\(.*?\)\s*\)\s*)?(?:\(([^()]*)\)\s*)?({NAME})\s*(?:\(([^()]*)\))?(.*)",
    re.DOTALL,
)
# These guide the assembler's choices, and change no result.
_HINTS = {
    "minnctapersm",
    "maxnctapersm",
    "maxnreg",
    "noreturn",
    "pragma",
    "maxclusterrank",
    "explicitcluster",
}
_DEEPEST_BLOCK = 200


def parse(ptx: str) -> Program:
    return _Parser().run(ptx)


def _blanked(match: re.Match[str]) -> str:
    return match[1] or "\n" * match[0].count("\n") or " "


class _Parser:
    def __init__(self) -> None:
        self._program = Program()
        self._module = self._scope = Scope(self._program)
        self._function_index = -1
        self._depth = 0
        self._line = 1
        self._label = ""
        self._callers: dict[tuple[int, ...], tuple[int, ...]] = {}

    def run(self, ptx: str) -> Program:
        text = _STRING_OR_COMMENT.sub(_blanked, ptx).rstrip()
        position = counted = 0
        try:
            while position < len(text):
                match = _STATEMENT.match(text, position)
                kind = match and match.lastgroup
                start = (
                    match.start("opcode" if kind == "operands" else kind or 0)
                    if match
                    else len(text) - len(text[position:].lstrip())
                )
                self._line += text.count("\n", counted, start)
                counted = start
                if match is None:
                    raise StatementError(f"{excerpt(text[start:])} is not a statement")
                position = match.end()
                if kind == "operands":
                    self._instruction(*match.group("guard", "opcode", "operands"))
                elif kind == "header":
                    has_body = text[position : position + 1] == "{"
                    self._header(match["header"], has_body)
                    position += 1
                elif kind != "section":  # sections hold only a debugger's tables
                    self._other(match)
            if self._depth:
                raise StatementError("the text ends inside a function")
            if not self._program.target:
                raise StatementError("there is no .target directive")
        except StatementError as error:
            raise error.at(self._line) from None
        return self._program

    def _instruction(self, guard: str | None, opcode: str, text: str) -> None:
        scope, line = self._scope, self._line
        function = scope.function
        if function is None:
            raise StatementError(f"{excerpt(opcode)} is outside any function")
        operands = [scope.operand(each, line) for each in split_commas(text)] if text.strip() else []
        guarded_by = scope.operand(guard, line) if guard else -1
        function.code += (self._program.string(opcode), line, guarded_by, len(operands), *operands)
        function.count += 1

    def _other(self, match: re.Match[str]) -> None:
        scope = self._scope
        if match["setting"]:
            self._setting(match["setting"], match["words"].strip())
        elif match["directive"] is not None:
            self._directive(match["directive"])
        elif scope.function is None:
            raise StatementError(f"{excerpt(match[0])} is outside any function")
        elif match["label"]:
            self._label = match["label"]
            scope.declare(self._label, Operand(Tag.LABEL, scope.function.count))
        elif match["brace"] == "{":
            self._enter(Scope(self._program, scope, scope.function))
        else:
            scope.close()
            self._scope, self._depth = scope.parent or self._module, self._depth - 1
            self._function_index = self._function_index if self._depth else -1

    def _enter(self, scope: Scope) -> None:
        self._scope, self._depth = scope, self._depth + 1
        if self._depth > _DEEPEST_BLOCK:
            raise StatementError(f"blocks are nested more than {_DEEPEST_BLOCK} deep")

    def _setting(self, name: str, words: str) -> None:
        if name == "target":
            self._program.target, *options = re.split(r"\s*,\s*", words)
            if "map_f64_to_f32" in options:
                raise StatementError("the target option map_f64_to_f32", unsupported=True)
        elif name == "address_size" and words != "64":
            raise StatementError(f".address_size {words}", unsupported=True)
        elif name == "file" and (match := re.match(r'(\d{1,9})\s+"(.*?)"', words)):
            self._program.files[int(match[1])] = match[2]
        elif name == "loc":
            places = re.findall(r"(?:^|inlined_at\s+)(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})", words)
            if not places:
                raise StatementError(f".loc {excerpt(words)} needs a file, a line and a column")
            own, caller = (tuple(map(int, place)) for place in (places[0], places[-1]))
            outermost = self._callers[own] = own if len(places) == 1 else self._callers.get(caller, caller)
            self._program.locations.append((self._line, *own[:2], *outermost[:2]))

    def _directive(self, text: str) -> None:
        word, *rest = text.split(None, 1) or [""]
        if word == ".branchtargets" and self._label in self._scope.names:
            targets = tuple(self._scope.operand(each, self._line) for each in "".join(rest).split(","))
            self._program.operands[self._scope.names[self._label]] = Operand(Tag.LIST, parts=targets)
        elif word == ".alias":
            alias, _, original = (each.strip() for each in "".join(rest).partition(","))
            if not {alias, original} <= self._module.names.keys():
                raise StatementError(f"{excerpt(text)} needs two declared functions")
            operands, names = self._program.operands, self._module.names
            operands[names[alias]] = operands[names[original]]
        elif text and not text.startswith((".pragma", ".callprototype", ".calltargets")):
            declare(text, self._scope, self._function_index)

    def _header(self, text: str, has_body: bool) -> None:
        match = _HEADER.fullmatch(text)
        if not match or self._depth:
            raise StatementError(f"{excerpt(text)} does not begin a function")
        kind, results, name, parameters, settings = match.groups()
        program = self._program
        earlier = program.operands[self._module.names[name]] if name in self._module.names else None
        if earlier is None or earlier.tag != Tag.FUNCTION:
            earlier = program.operands[
                self._module.declare(name, Operand(Tag.FUNCTION, len(program.functions)))
            ]
            program.functions.append(Function(name, kind == "entry"))
        function = program.functions[earlier.value]
        if not has_body:
            return
        if function.defined:
            raise StatementError(f"{name} is defined twice")
        function.defined, self._function_index = True, earlier.value
        self._enter(Scope(program, self._module, function))
        space = Space.PARAM if function.is_kernel else Space.LOCAL
        for declared, texts in ((function.results, results), (function.parameters, parameters)):
            for each in split_commas(texts) if texts and texts.strip() else ():
                declared += declare(each, self._scope, self._function_index, space)
        self._launch_bounds(function, settings)

    def _launch_bounds(self, function: Function, settings: str) -> None:
        for name, words in re.findall(r"\.(\w+)([^.]*)", settings):
            if name in _HINTS:
                continue
            if name not in ("maxntid", "reqntid", "reqnctapercluster"):
                raise StatementError(f"the directive .{name}", unsupported=True)
            sizes = (*map(literals.integer, words.split(",")), 1, 1)[:3]
            if not all(0 < size < 1 << 16 for size in sizes):
                raise StatementError(f".{name} has a size that no launch can have")
            if name == "maxntid":
                function.most_threads = math.prod(sizes)
            elif name == "reqntid":
                function.required_block = sizes
            else:
                function.required_cluster = sizes
