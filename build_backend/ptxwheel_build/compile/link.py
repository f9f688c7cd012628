"""Joins the PTX of several source files into one module, as a linker would join their machine code."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.module import Directive, Function, PtxModule
from ptxwheel.ptx.operands import integer_literal
from ptxwheel.ptx.renaming import renamed, section_labels
from ptxwheel.ptx.tokens import names_in
from ptxwheel_build.compile.names import LOCAL_SUFFIX, demangled
from ptxwheel_build.compile.ptx import reading_compiled
from ptxwheel_build.errors import BuildError

_HEADER = (".version", ".target", ".address_size")
# A relocatable compile puts this, then as many characters as it says and "_", before each static symbol.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,9})_(.+)")


class _Symbol(NamedTuple):
    """A function or a variable, as one file declares or defines it."""

    name: str
    item: Function | Declaration
    text: str

    @property
    def is_function(self) -> bool:
        return isinstance(self.item, Function)

    @property
    def defines(self) -> bool:
        return self.item.is_defined if isinstance(self.item, Function) else self.item.linkage != ".extern"

    @property
    def is_private(self) -> bool:
        """Every unsized shared array starts at the same address, whatever its name."""
        item = self.item
        is_dynamic = isinstance(item, Declaration) and item.space == ".shared" and not self.defines
        return is_dynamic or not item.linkage


def link(units: Mapping[str, str]) -> str:
    """`units` maps each source file to its relocatable PTX. What no file defines is left to the assembler."""
    modules = dict(zip(units, _kept_apart(list(units.values())), strict=True))
    files = {source: list(_symbols(module)) for source, module in modules.items()}
    symbols = [symbol for file in files.values() for symbol in file]
    definitions = _choose_definitions(files)

    prototypes = {}
    for name, item, text in (each for each in symbols if each.is_function and not each.defines):
        linkage = definitions[name].item.linkage if name in definitions else item.linkage
        prototypes[name] = f"{linkage} {text.removeprefix(item.linkage).lstrip()}".lstrip()
    variables = {each.name: definitions.get(each.name, each) for each in symbols if not each.is_function}
    directives = [
        (item.name, module.text[item.start : item.end])
        for module in modules.values()
        for item in module.items
        if isinstance(item, Directive)
    ]
    parts = [
        *{name: text for name, text in directives if name in _HEADER}.values(),
        *prototypes.values(),
        *(each.text for each in _in_order_of_use(variables)),
        *(each.text for each in definitions.values() if each.is_function),
        *(text for name, text in directives if name not in _HEADER),
    ]
    return "\n".join(parts) + "\n"


def _symbols(module: PtxModule) -> Iterator[_Symbol]:
    for item in module.items:
        if isinstance(item, Function):
            yield _Symbol(item.name, item, module.text[item.start : item.end])
        elif isinstance(item, Declaration):
            if len(item.declarators) > 1:
                raise BuildError(f"Cannot link {item.declarators[1].name}. Declare it by itself.")
            yield _Symbol(item.declarators[0].name, item, module.text[item.start : item.end])


def _kept_apart(texts: list[str]) -> Iterator[PtxModule]:
    """Rename what is private to one file and has a name that another uses. Number all `.file`s in turn."""
    users: Counter[str] = Counter()
    for text in texts:
        with reading_compiled(text) as module:
            users.update(
                {*(_without_prefix(each.name) for each in _symbols(module)), *section_labels(module)}
            )
    files_before = 0
    for number, text in enumerate(texts):
        with reading_compiled(text) as module:
            names = {each.name: _without_prefix(each.name) for each in _symbols(module)}
            private = [*(each.name for each in _symbols(module) if each.is_private), *section_labels(module)]
            for name in private:
                if users[plain := _without_prefix(name)] > 1:
                    names[name] = f"{plain}{LOCAL_SUFFIX}{number}"
            yield PtxModule(renamed(module, names, files_before))
            numbers = (integer_literal(each.arguments[0]) or 0 for each in module.directives(".file"))
            files_before += max(numbers, default=0)


def _without_prefix(symbol: str) -> str:
    match = _STATIC_PREFIX.fullmatch(symbol)
    return match[2][int(match[1]) + 1 :] if match else symbol


def _choose_definitions(files: Mapping[str, list[_Symbol]]) -> dict[str, _Symbol]:
    """Templates and inline functions are weak: any one copy serves."""
    chosen: dict[str, _Symbol] = {}
    strong: dict[str, str] = {}
    for source, symbols in files.items():
        for symbol in (each for each in symbols if each.defines):
            if symbol.item.linkage in (".weak", ".common"):
                chosen.setdefault(symbol.name, symbol)
            elif strong.setdefault(symbol.name, source) == source:
                chosen[symbol.name] = symbol
            else:
                raise BuildError(
                    f"{demangled(symbol.name)} is defined in both {strong[symbol.name]} and {source}. "
                    "Make it static or inline, or define it once."
                )
    return chosen


def _in_order_of_use(variables: dict[str, _Symbol]) -> Iterator[_Symbol]:
    """A variable comes after those whose addresses it holds."""
    waiting = dict(variables)

    def take(name: str) -> Iterator[_Symbol]:
        if variable := waiting.pop(name, None):
            assert isinstance(variable.item, Declaration)
            for used in names_in(variable.item.declarators[0].initial):
                yield from take(used)
            yield variable

    for name in variables:
        yield from take(name)
