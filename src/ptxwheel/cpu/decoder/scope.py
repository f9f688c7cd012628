"""The names that a block of PTX declares, and the operands that are written with them."""

import re

from ptxwheel.cpu.decoder import literals
from ptxwheel.cpu.decoder.program import Function, Operand, Program, StatementError, Tag, excerpt

NAME = r"[A-Za-z_$%][\w$]*"
_SYMBOL = re.compile(rf"(!?)\s*({NAME})(?:\.([xyzwrgba]))?\s*(?:([-+].*)|\[(.*)\])?", re.ASCII | re.DOTALL)
_PUNCTUATION = re.compile(r"[,(){}\[\]]")
_DEEPEST_OPERAND = 4


def split_commas(text: str) -> list[str]:
    """The parts between commas that are outside all brackets."""
    if "{" not in text and "(" not in text and ("[" not in text or "," not in text[text.index("[") :]):
        return text.split(",")
    parts, start, depth = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        if match[0] != ",":
            depth += 1 if match[0] in "({[" else -1
        elif not depth:
            parts.append(text[start : match.start()])
            start = match.end()
    return [*parts, text[start:]]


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

    def new_register(self, name: str, bits: int) -> int:
        if self.function is None:
            raise StatementError("registers outside a function", unsupported=True)
        self.function.register_bits.append(bits)
        return self.declare(name, Operand(Tag.REGISTER, len(self.function.register_bits) - 1))

    def declare(self, name: str, operand: Operand) -> int:
        index = self.names[name] = self.program.add(operand)
        return index

    def find(self, name: str) -> int | None:
        prefix = name.rstrip("0123456789")
        scope: Scope | None = self
        while scope is not None:
            index = scope.names.get(name)
            # A label further down in this block hides one of the same name outside it.
            if index is not None and (scope is self or self.program.operands[index].tag != Tag.LABEL):
                return index
            if prefix in scope.ranges and 0 < len(name) - len(prefix) < 10:
                count, bits = scope.ranges[prefix]
                if int(name[len(prefix) :]) < count:
                    return scope.new_register(name, bits)
            scope = scope.parent
        return None

    def operand(self, text: str, line: int, depth: int = 0) -> int:
        index = self.known.get(text)
        if index is None:
            index = self.known[text] = self._parse(text.strip(), line, depth)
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

    def _parse(self, text: str, line: int, depth: int) -> int:
        if not text or depth > _DEEPEST_OPERAND:
            raise StatementError("an operand is missing" if not text else "an operand is nested too deeply")
        if (text[0] == "%" and text[1:].isalnum()) and (index := self.find(text)) is not None:
            return index
        add = self.program.add
        brackets = text[0] + text[-1]
        if brackets == "{}" or (brackets == "()" and not re.match(r"\(+\s*[-~\d][^,]*$", text)):
            items = split_commas(text[1:-1]) if text[1:-1].strip() else []
            return add(Operand(Tag.LIST, parts=tuple(self.operand(item, line, depth + 1) for item in items)))
        if brackets == "[]":
            return self._address(split_commas(text[1:-1]), line, depth + 1)
        if text == "_":
            return add(Operand(Tag.SINK))
        if text[0] in "-+~(.0123456789" or text.startswith("WARP_SZ"):
            return add(literals.number(text))
        if "|" in text:
            first, _, second = text.partition("|")
            return add(
                Operand(
                    Tag.PAIR, parts=tuple(self.operand(each, line, depth + 1) for each in (first, second))
                )
            )
        return self._symbol(text, line)

    def _address(self, parts: list[str], line: int, depth: int) -> int:
        match = re.fullmatch(rf"\s*({NAME})\s*([-+].*)", parts[0], re.DOTALL)
        base, offset = (match[1], literals.integer(match[2].removeprefix("+"))) if match else (parts[0], 0)
        operands = tuple(self.operand(part, line, depth) for part in (base, *parts[1:]))
        return self.program.add(Operand(Tag.ADDRESS, extra=offset, parts=operands))

    def _symbol(self, text: str, line: int) -> int:
        match = _SYMBOL.fullmatch(text)
        if not match:
            raise StatementError(f"{excerpt(text)} is not an operand")
        negated, name, component, offset, element = match.groups()
        index = self.find(name)
        if index is None:
            if name[0] == "%":
                return self.program.add(Operand(Tag.SPECIAL, self.program.string(text)))
            if name != text:
                raise StatementError(f"{excerpt(name)} is not declared")
            index = self.program.add(Operand(Tag.SINK))
            self.forward.setdefault(name, ([], line))[0].append(index)
            return index
        found = self.program.operands[index]
        if name == text:
            return index
        if component and found.tag == Tag.LIST and "xyzwrgba".index(component) % 4 < len(found.parts):
            return found.parts["xyzwrgba".index(component) % 4]
        if negated and found.tag == Tag.REGISTER and not (component or offset or element):
            return self.program.add(found._replace(extra=1))
        if offset and found.tag == Tag.VARIABLE:
            return self.program.add(found._replace(extra=literals.integer(offset)))
        raise StatementError(f"the operand {excerpt(text)}", unsupported=True)
