"""The names that a block of PTX declares, and the operands that are written with them."""

from ptxwheel.cpu.decoder.program import Function, Operand, Program, StatementError, Tag
from ptxwheel.ptx import operands as syntax
from ptxwheel.ptx.declarations import place_in_range
from ptxwheel.ptx.tokens import excerpt

_COMPONENTS = {f".{letter}": index % 4 for index, letter in enumerate("xyzwrgba")}


class Scope:
    def __init__(
        self, program: Program, parent: "Scope | None" = None, function: Function | None = None
    ) -> None:
        self.program, self.parent, self.function = program, parent, function
        self.names: dict[str, int] = {}
        self.ranges: dict[str, tuple[int, int]] = {}
        """For `.reg .b32 %r<9>`, the count and the bits by "%r". Only those that are used get a number."""
        self.known: dict[str, int] = {}
        """Operands by their text, since most recur."""
        self.forward: dict[str, tuple[list[int], int]] = {}
        """Names that must turn out to be labels: the operands that wait for each, and its first line."""
        self.refused: dict[str, str] = {}
        """What is unsupported about a name's declaration. A range is here as in "%r<>"."""

    def new_register(self, name: str, bits: int) -> int:
        if self.function is None:
            raise StatementError("registers outside a function", unsupported=True)
        if bits == 128:  # the core takes it as a vector of its two halves
            halves = tuple(self.new_register(f"{name}.{half}", 64) for half in ("low", "high"))
            return self.declare(name, Operand(Tag.LIST, parts=halves))
        self.function.register_bits.append(bits)
        return self.declare(name, Operand(Tag.REGISTER, len(self.function.register_bits) - 1))

    def declare(self, name: str, operand: Operand) -> int:
        self.refused.pop(name, None)
        index = self.names[name] = self.program.add(operand)
        return index

    def find(self, name: str) -> int | None:
        prefix, number = place_in_range(name)
        scope: Scope | None = self
        while scope is not None:
            if what := scope.refused.get(name) or (number is not None and scope.refused.get(f"{prefix}<>")):
                raise StatementError(what, unsupported=True)
            index = scope.names.get(name)
            # A label further down in this block hides one of the same name outside it.
            if index is not None and (scope is self or self.program.operands[index].tag != Tag.LABEL):
                return index
            count, bits = scope.ranges.get(prefix, (0, 0))
            if number is not None and number < count:
                name = f"{prefix}{number}"
                return scope.names[name] if name in scope.names else scope.new_register(name, bits)
            scope = scope.parent
        return None

    def operand(self, code: str, line: int) -> int:
        index = self.known.get(code)
        if index is None:
            index = self.known[code] = self.resolve(syntax.parse_operand(code), line)
        return index

    def close(self) -> None:
        """Give each forward reference its label, or hand it to the enclosing block."""
        for name, (waiting, line) in self.forward.items():
            if name in self.names:
                for index in waiting:
                    self.program.operands[index] = self.program.operands[self.names[name]]
            elif self.parent is not None and self.parent.function is not None:
                self.parent.forward.setdefault(name, ([], line))[0].extend(waiting)
            else:
                raise StatementError(f"{excerpt(name)} is not declared").at(line)

    def resolve(self, operand: syntax.Operand, line: int) -> int:
        add = self.program.add
        if isinstance(operand, syntax.Symbol):
            return self._symbol(operand, line)
        if isinstance(operand, int):
            return add(Operand(Tag.INTEGER, operand))
        if isinstance(operand, syntax.Float):
            return add(
                Operand(Tag.FLOAT32 if operand.size == 4 else Tag.FLOAT64, syntax.signed64(operand.bits))
            )
        if isinstance(operand, syntax.Applied):
            raise StatementError("generic() and masks are only for initial values")
        parts = tuple(self.resolve(part, line) for part in operand.parts)
        if isinstance(operand, syntax.Address):
            return add(Operand(Tag.ADDRESS, extra=operand.offset, parts=parts))
        return add(Operand(Tag.LIST if isinstance(operand, syntax.Group) else Tag.PAIR, parts=parts))

    def _symbol(self, symbol: syntax.Symbol, line: int) -> int:
        name, negated, component, offset, element = symbol
        add, index = self.program.add, self.find(name)
        extras = negated + bool(component) + (offset is not None) + (element is not None)
        if index is None:
            if name[0] == "%" and extras == bool(component):
                return add(Operand(Tag.SPECIAL, self.program.string(name + component)))
            if extras:
                raise StatementError(f"{excerpt(name)} is not declared")
            index = add(Operand(Tag.SINK))
            if name != "_":
                self.forward.setdefault(name, ([], line))[0].append(index)
            return index
        if not extras:
            return index
        found = self.program.operands[index]
        if extras == 1 and found.tag == Tag.LIST and _COMPONENTS.get(component, 8) < len(found.parts):
            return found.parts[_COMPONENTS[component]]
        if extras == 1 and found.tag == Tag.REGISTER and negated:
            return add(found._replace(extra=1))
        if extras == 1 and found.tag == Tag.VARIABLE and offset is not None:
            return add(found._replace(extra=offset))
        raise StatementError(f"this use of the operand {excerpt(name)}", unsupported=True)
