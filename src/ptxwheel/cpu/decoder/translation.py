"""Follows a module's functions and blocks, and turns their statements into a program."""

import math

from ptxwheel.cpu.decoder.declarations import declare
from ptxwheel.cpu.decoder.program import REFUSED, Function, Operand, Program, Space, StatementError, Tag
from ptxwheel.cpu.decoder.scope import Scope
from ptxwheel.ptx import module as syntax
from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.source_lines import SourceLines
from ptxwheel.ptx.statements import BodyDirective, Brace, Instruction, Label, statements
from ptxwheel.ptx.tokens import PtxSyntaxError, split_commas

# These guide the assembler's choices, and change no result.
_HINTS = {
    ".minnctapersm", ".maxnctapersm", ".maxnreg", ".noreturn", ".pragma", ".maxclusterrank",
    ".explicitcluster",
}  # fmt: skip
_BOUNDS = {".maxntid", ".reqntid", ".reqnctapercluster"}
_DEEPEST_BLOCK = 200


def translate(ptx: str) -> Program:
    return _Translator(ptx).run()


class _Translator:
    def __init__(self, text: str) -> None:
        self._text = text
        self._program = Program()
        self._module = Scope(self._program)
        self._line, self._counted = 1, 0

    def run(self) -> Program:
        try:
            module = syntax.PtxModule(self._text)
            for item in module.items:
                self._reach(item.start)
                if isinstance(item, syntax.Function):
                    self._function(module, item)
                elif isinstance(item, Declaration):
                    declare(item, self._module, -1)
                else:
                    self._directive(item)
            if not self._program.target:
                raise StatementError("there is no .target directive")
            self._program.source_lines = SourceLines.of(module).encode()
        except StatementError as error:
            raise error.at(self._line) from None
        except PtxSyntaxError as error:
            raise StatementError(str(error)).at(error.line or self._line) from None
        return self._program

    def _reach(self, position: int) -> int:
        """The line of a position, which must not be before the last."""
        self._line += self._text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    def _directive(self, directive: syntax.Directive) -> None:
        name, arguments = directive.name, directive.arguments
        if name == ".target":
            self._program.target = arguments[0]
            if "map_f64_to_f32" in arguments:
                raise StatementError("the target option map_f64_to_f32", unsupported=True)
        elif name == ".address_size" and arguments != ("64",):
            raise StatementError(f".address_size {arguments[0]}", unsupported=True)
        elif name == ".alias":
            operands, names = self._program.operands, self._module.names
            if len(arguments) != 2 or not names.keys() >= set(arguments):
                raise StatementError(".alias needs two declared functions")
            operands[names[arguments[0]]] = operands[names[arguments[1]]]
        elif name not in (".version", ".address_size", ".pragma", ".section", ".file"):
            raise StatementError(f"the directive {name}", unsupported=True)

    def _function(self, module: syntax.PtxModule, item: syntax.Function) -> None:
        program, names = self._program, self._module.names
        if item.name not in names or program.operands[names[item.name]].tag != Tag.FUNCTION:
            self._module.declare(item.name, Operand(Tag.FUNCTION, len(program.functions)))
            program.functions.append(Function(item.name, item.is_kernel))
        index = program.operands[names[item.name]].value
        function = program.functions[index]
        if not item.is_defined:
            return
        if function.defined:
            raise StatementError(f"{item.name} is defined twice")
        function.defined = True
        scope = Scope(program, self._module, function)
        space = Space.PARAM if function.is_kernel else Space.LOCAL
        function.results = [each for one in item.results for each in declare(one, scope, index, space)]
        function.parameters = [each for one in item.parameters for each in declare(one, scope, index, space)]
        _set_launch_bounds(function, item)
        for name in sorted(item.attributes.keys() - _HINTS - _BOUNDS):
            self._refuse(function, f"the directive {name}")
        for what in scope.refused.values():
            self._refuse(function, what)
        self._body(module, item, [scope], index)

    def _body(self, module: syntax.PtxModule, item: syntax.Function, scopes: list[Scope], index: int) -> None:
        program, label = self._program, ""
        function = program.functions[index]
        for statement in statements(module, item):
            scope, line = scopes[-1], self._reach(statement.start)
            if isinstance(statement, Instruction):
                try:
                    operands = [scope.operand(each, line) for each in split_commas(statement.operands)]
                    guard = scope.operand(statement.guard, line) if statement.guard else -1
                except StatementError as error:
                    if not error.unsupported:
                        raise
                    self._refuse(function, str(error))
                    continue
                function.code += (program.string(statement.opcode), line, guard, len(operands), *operands)
                function.count += 1
            elif isinstance(statement, Label):
                label = statement.name
                scope.declare(label, Operand(Tag.LABEL, function.count))
            elif isinstance(statement, Brace):
                _enter_or_leave(scopes, statement)
            elif isinstance(statement, BodyDirective):
                self._body_directive(statement, function, scope, label)
            elif isinstance(statement, Declaration):
                declare(statement, scope, index)
        if len(scopes) > 1:
            raise StatementError("a block is never closed")
        scopes[0].close()

    def _body_directive(self, directive: BodyDirective, function: Function, scope: Scope, label: str) -> None:
        if directive.name == ".branchtargets" and label in scope.names:
            targets = tuple(scope.operand(each, self._line) for each in split_commas(directive.arguments))
            self._program.operands[scope.names[label]] = Operand(Tag.LIST, parts=targets)
        elif directive.name not in (".pragma", ".callprototype", ".calltargets", ".target"):
            self._refuse(function, f"the directive {directive.name}")

    def _refuse(self, function: Function, what: str) -> None:
        self._program.refusals.setdefault(self._line, what)
        function.code += (self._program.string(REFUSED), self._line, -1, 0)
        function.count += 1


def _enter_or_leave(scopes: list[Scope], brace: Brace) -> None:
    inner = scopes[-1]
    if brace.opens:
        scopes.append(Scope(inner.program, inner, inner.function))
    else:
        scopes.pop().close()
    if not 0 < len(scopes) <= _DEEPEST_BLOCK:
        raise StatementError(f"blocks must match, and be nested at most {_DEEPEST_BLOCK} deep")


def _set_launch_bounds(function: Function, item: syntax.Function) -> None:
    for name, numbers in item.attributes.items():
        if name not in _BOUNDS:
            continue
        sizes = (*numbers, 1, 1)[:3]
        if not numbers or not all(0 < size < 1 << 16 for size in sizes):
            raise StatementError(f"{name} has a size that no launch can have")
        if name == ".maxntid":
            function.most_threads = math.prod(sizes)
        elif name == ".reqntid":
            function.required_block = sizes
        else:
            function.required_cluster = sizes
