"""Makes a module of one kernel and what it calls."""

import re
from collections import defaultdict

from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.module import Directive, Edit, Function, Item, PtxModule
from ptxwheel.ptx.statements import BodyDirective, mentioning, statements
from ptxwheel.ptx.tokens import PtxSyntaxError, names_in

# The symbols of the compiler's read-only data: strings, function names for `assert`, and tables.
_COMPILERS_DATA = re.compile(
    r"\$str(?:\$\w+)*|__unnamed_\d+(?:\$\w+)?|__cudart_[\w$]+|__const_\$[\w$]+"
    r"|__(?:func|PRETTY_FUNCTION|FUNCTION)__[\w$]*"
)
_UNDERSTOOD = (".version", ".target", ".address_size", ".file", ".pragma", ".section")


class Isolator:
    """Reads a module's PTX once, for any number of its kernels."""

    def __init__(self, text: str) -> None:
        self._by_name: defaultdict[str, list[Function | Declaration]] = defaultdict(list)
        try:
            self._module = module = PtxModule(text)
            self._call_indirectly = {each.name for each in module.functions if self._calls_indirectly(each)}
        except PtxSyntaxError:
            return
        # An alias is a second way to a function, and debug information refers to them all.
        directives = [item for item in module.items if isinstance(item, Directive)]
        if any(each.name not in _UNDERSTOOD or ".debug_info" in each.arguments for each in directives):
            return
        for item in module.items:
            if not isinstance(item, Directive):
                if isinstance(item, Declaration) and any(each.range_size for each in item.declarators):
                    self._by_name.clear()
                    return
                for name in _names(item):
                    self._by_name[name].append(item)

    def isolate(self, symbol: str) -> str | None:
        """The module with only the kernel's items, or None. Each remaining line keeps its number."""
        if (needed := self.items_for(symbol)) is None:
            return None
        starts = {item.start for item in needed}
        unused = (Edit(item.start, item.end) for item in self._module.items if item.start not in starts)
        return self._module.edited(unused, keep_lines=True).rstrip() + "\n"

    def items_for(self, symbol: str) -> list[Item] | None:
        """What a module of this one kernel holds, or None if the kernel needs the whole module.

        It does if it uses a variable, because other kernels and `Module.write` must reach the same copy.
        """
        if symbol not in self._by_name:
            return None
        module, needed, unread = self._module, {symbol}, [symbol]
        while unread:
            for item in self._by_name[unread.pop()]:
                if isinstance(item, Declaration) and not _may_be_copied(item):
                    return None
                # A local name that hides one of these only keeps more than is needed.
                found = self._by_name.keys() & names_in(module.code[item.start : item.end])
                unread += found - needed
                needed |= found
        if any(self._has_a_variable(each) for each in module.functions if each.name in needed):
            return None
        # A function's address means nothing in another module, and any kept function's could be handed on.
        keeps_functions = any(each.name in needed and not each.is_kernel for each in module.functions)
        if self._call_indirectly if keeps_functions else self._call_indirectly & needed:
            return None
        return [i for i in module.items if isinstance(i, Directive) or not needed.isdisjoint(_names(i))]

    def _calls_indirectly(self, function: Function) -> bool:
        return any(
            isinstance(each, BodyDirective) and each.name in (".callprototype", ".calltargets")
            for each in mentioning(self._module, function, ".call")
        )

    def _has_a_variable(self, function: Function) -> bool:
        """One that is declared in its body, and outlasts a launch."""
        try:
            declared = [each for each in statements(self._module, function) if isinstance(each, Declaration)]
        except PtxSyntaxError:
            return True
        return any(each.space in (".global", ".const") for each in declared)


def _names(item: Function | Declaration) -> list[str]:
    return [item.name] if isinstance(item, Function) else [each.name for each in item.declarators]


def _may_be_copied(variable: Declaration) -> bool:
    """Shared memory belongs to one launch, and nothing writes the compiler's data."""
    return variable.space == ".shared" or all(
        each.initial and _COMPILERS_DATA.fullmatch(each.name) for each in variable.declarators
    )
