"""Joins the PTX of several source files into one module, as a linker would join their machine code."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ptxwheel_build.compile.names import LOCAL_SUFFIX, demangled
from ptxwheel_build.errors import BuildError

_HEADER = re.compile(r"(?m)^\.address_size 64\n")
_STRUCTURE = re.compile(r'//.*|(?P<line>\.file\s.*)|"(?:[^"\\\n]|\\.)*+"|[{};]')
_FUNCTION = re.compile(r"\.(?:func|entry)\s*(?:\.attribute\s*\(.*?\)\)\s*)?(?:\([^()]*\)\s*)?([\w$]+)")
_VARIABLE = re.compile(r"(?<![\w$])([\w$]++)\s*(?:\[\d*\]\s*)*[=;]")
_IDENTIFIER = re.compile(r"(?<![\w$.%])[A-Za-z_$][\w$]*")
# A relocatable compile puts this, then as many characters as it says and "_", before each static name.
_STATIC_PREFIX = re.compile(r"\b__nv_static_(\d{1,9})_([\w$]+)")


@dataclass
class _Item:
    """One statement at the top level of a PTX file."""

    text: str

    def __post_init__(self) -> None:
        function = _FUNCTION.search(self.text.partition("{")[0])
        self.is_debug = self.text.startswith((".file", ".section", ".pragma"))
        match = None if self.is_debug else function or _VARIABLE.search(self.text)
        self.name = match[1] if match else ""
        self.is_function = bool(function) and not self.is_debug
        self.linkage = next(
            (w for w in (".extern", ".visible", ".weak", ".common") if self.text.startswith(w)), ""
        )
        self.is_prototype = self.is_function and self.text.endswith(";")
        self.defines = bool(self.name) and self.linkage != ".extern" and not self.is_prototype


def link(units: Mapping[str, str]) -> str:
    """`units` maps each source file to its relocatable PTX. What no file defines is left to the assembler."""
    header = ""
    files = {}
    for source, ptx in units.items():
        end = _HEADER.search(ptx)
        if end is None:
            return ptx  # no PTX at all, which the caller reports
        header = header or ptx[: end.end()]
        plain = _STATIC_PREFIX.sub(lambda match: match[2][int(match[1]) + 1 :], ptx[end.end() :])
        files[source] = list(_items(plain))
    _keep_apart(files)
    items = [item for file in files.values() for item in file]
    definitions = _choose_definitions(files)

    prototypes = {}
    for item in items:
        if item.is_prototype:
            linkage = definitions.get(item.name, item).linkage
            prototypes[item.name] = f"{linkage} {item.text.removeprefix(item.linkage).lstrip()}".lstrip()
    undefined = {i.name: i for i in items if i.name and not i.is_function and i.name not in definitions}
    variables = {name: item for name, item in (undefined | definitions).items() if not item.is_function}
    parts = [
        *prototypes.values(),
        *(item.text for item in _in_order_of_use(variables)),
        *(item.text for item in definitions.values() if item.is_function),
        *(item.text for item in items if item.is_debug),
    ]
    return header + "\n" + "\n".join(parts) + "\n"


def _items(ptx: str) -> Iterator[_Item]:
    start = depth = 0
    for match in _STRUCTURE.finditer(ptx):
        token = match[0]
        depth += {"{": 1, "}": -1}.get(token, 0)
        if depth:
            continue
        if token.startswith("//") and not ptx[start : match.start()].strip():
            start = match.end()
        elif match["line"] or token == ";" or (token == "}" and not ptx.startswith(";", match.end())):
            yield _Item(ptx[start : match.end()].strip())
            start = match.end()


def _keep_apart(files: dict[str, list[_Item]]) -> None:
    """Rename what is private to one file and has a name that another uses. Number all `.file`s in turn."""
    users = Counter(name for items in files.values() for name in {item.name for item in items})
    files_before = 0
    for number, items in enumerate(files.values()):
        # Every unsized shared array starts at the same address, whatever its name.
        private = {i.name for i in items if not i.linkage or re.match(r"\.extern \.shared.*\[\];", i.text)}
        renamed = {name: f"{name}{LOCAL_SUFFIX}{number}" for name in private if name and users[name] > 1}
        items[:] = [_Item(_renumbered(item.text, renamed, number, files_before)) for item in items]
        listed = (re.match(r"\.file\s+(\d{1,9})", item.text) for item in items)
        files_before = max((int(match[1]) for match in listed if match), default=files_before)


def _renumbered(text: str, renamed: Mapping[str, str], number: int, files_before: int) -> str:
    text = text.replace("$L__info_string", f"$L__info{number}_string")
    text = re.sub(
        r"((?:\.file|\.loc|inlined_at)\s+)(\d{1,9})", lambda m: f"{m[1]}{int(m[2]) + files_before}", text
    )
    if not renamed or text.startswith(".file"):
        return text
    return _IDENTIFIER.sub(lambda match: renamed.get(match[0], match[0]), text)


def _choose_definitions(files: Mapping[str, list[_Item]]) -> dict[str, _Item]:
    """Templates and inline functions are weak: any one copy serves."""
    chosen: dict[str, _Item] = {}
    strong: dict[str, str] = {}
    for source, items in files.items():
        for item in (item for item in items if item.defines):
            if item.linkage in (".weak", ".common"):
                chosen.setdefault(item.name, item)
            elif strong.setdefault(item.name, source) == source:
                chosen[item.name] = item
            else:
                raise BuildError(
                    f"{demangled(item.name)} is defined in both {strong[item.name]} and {source}. "
                    "Make it static or inline, or define it once."
                )
    return chosen


def _in_order_of_use(variables: dict[str, _Item]) -> Iterator[_Item]:
    """A variable comes after those whose addresses it holds."""
    waiting = dict(variables)

    def take(name: str) -> Iterator[_Item]:
        if item := waiting.pop(name, None):
            for used in _IDENTIFIER.findall(item.text.partition("=")[2]):
                yield from take(used)
            yield item

    for name in variables:
        yield from take(name)
