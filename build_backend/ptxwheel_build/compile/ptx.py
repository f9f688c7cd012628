"""Turns PTX, from a compiler or from a `.ptx` source, into a body to ship."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ptxwheel.bundle import packing
from ptxwheel.errors import TargetError
from ptxwheel.ptx.constants import constants_in
from ptxwheel.ptx.declarations import Declaration
from ptxwheel.ptx.module import Edit, Function, Item, PtxModule
from ptxwheel.ptx.operands import parse_operand
from ptxwheel.ptx.register_trades import trades_registers
from ptxwheel.ptx.signatures import Parameter, signatures
from ptxwheel.ptx.statements import BodyDirective, mentioning
from ptxwheel.ptx.tokens import PtxSyntaxError, excerpt, placed_names, without_comments
from ptxwheel.targets import Target, Version, parse_target
from ptxwheel_build.compile.line_tables import split_off_lines
from ptxwheel_build.compile.probes import Answers, read_answers
from ptxwheel_build.errors import BuildError

_EXPORT = "PTXWHEEL_EXPORT_"
# It only tells which bytes of a wide load go unused, and would raise the floor to CUDA 12.3.
_LOAD_HINT = '"used_bytes_mask '


@dataclass(frozen=True)
class Body:
    text: str
    """The PTX after its `.version` and `.target` lines."""
    stamped_version: Version
    signatures: Mapping[str, tuple[Parameter, ...]]
    needs_whole_program: bool
    """Linkers drop `setmaxnreg`, and then spill."""
    exports: Mapping[str, int] = field(default_factory=dict)
    instances: Mapping[str, str] = field(default_factory=dict)
    """The symbol of each entry of `instantiate`."""
    type_symbols: Mapping[str, str] = field(default_factory=dict)
    """For each `extern "C"` kernel, a symbol that spells its type."""
    source_lines: bytes = b""
    """The table of line information that was taken out of `text`."""

    @functools.cached_property
    def digest(self) -> str:
        return packing.digest(self.text)

    @functools.cached_property
    def placeholders(self) -> frozenset[str]:
        return constants_in(self.text)


@contextlib.contextmanager
def reading_compiled(ptx: str) -> Iterator[PtxModule]:
    try:
        module = PtxModule(ptx)
        module.header()
        yield module
    except PtxSyntaxError as error:
        if ".version" not in ptx:
            raise BuildError(
                "The compiler gave no PTX. Remove from `options` whatever asks for other output."
            ) from None
        place = excerpt(ptx.split("\n")[error.line - 1])
        raise BuildError(f"Its PTX is malformed at {place}: {error}. Check its inline assembly.") from None


def read_body(ptx: str, *, keeps_variables: bool = False, splits_off_lines: bool = False) -> Body:
    """Read what a compiler wrote. Host code may use a variable that no kernel does."""
    ptx = ptx.replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
    with reading_compiled(ptx) as module:
        version, target = module.header()
        answers = read_answers(module)
        unneeded = () if keeps_variables else _unneeded(module, answers)
        removals = sorted(_with_its_line(ptx, each) for each in (*unneeded, *_load_hints(module)))
        text = module.edited([Edit(0, target.end), *removals]).removeprefix("\n")
        text, source_lines = split_off_lines(text) if splits_off_lines else (text, b"")
        return Body(
            text=_as_ascii(text),
            stamped_version=version,
            signatures=signatures(module),
            needs_whole_program=trades_registers(module),
            exports=dict(_exports(module)),
            instances=answers.instances,
            type_symbols=answers.types,
            source_lines=source_lines,
        )


def _with_its_line(text: str, part: Item | BodyDirective) -> Edit:
    line_end = text.rfind("\n", 0, part.start)
    has_own_line = not text[line_end : part.start].strip() and text.startswith("\n", part.end)
    return Edit(line_end if has_own_line else part.start, part.end)


def _unneeded(module: PtxModule, answers: Answers) -> Iterator[Item]:
    """The probes, and the variables that the compiler keeps for each `constexpr`, which take memory."""
    in_probes = Counter(answers.instances.values())

    def uses(name: str) -> int:
        return _count_name(module.code, name) - in_probes[name]

    for item in module.items:
        if isinstance(item, Declaration) and len(item.declarators) == 1:
            (variable,) = item.declarators
            is_scalar = item.space == ".global" and item.linkage != ".extern" and not variable.dimensions
            if variable.name in answers.variables or (is_scalar and uses(variable.name) == 1):
                yield item
        # Taking a kernel's address makes the compiler declare it before it defines it.
        elif isinstance(item, Function) and item.is_kernel and not item.is_defined and uses(item.name) == 2:
            yield item


def _count_name(code: str, name: str) -> int:
    """Searching for a few names is far quicker than listing them all."""
    count, start = 0, -1
    while (start := code.find(name, start + 1)) >= 0:
        found = next(placed_names(code, start, start + len(name) + 1), None)
        count += bool(found and found.span() == (start, start + len(name)))
    return count


def _load_hints(module: PtxModule) -> Iterator[BodyDirective]:
    for function in module.functions:
        for each in mentioning(module, function, _LOAD_HINT):
            if isinstance(each, BodyDirective) and each.name == ".pragma":
                strings = module.text[each.end - 1 - len(each.arguments) : each.end - 1].strip()
                if strings.startswith(_LOAD_HINT) and strings.count('"') == 2:
                    yield each


def _exports(module: PtxModule) -> Iterator[tuple[str, int]]:
    for variable in (each for declaration in module.variables() for each in declaration.declarators):
        if variable.name.startswith(_EXPORT):
            value = parse_operand(variable.initial or "0")
            if not isinstance(value, int):
                raise BuildError(
                    f"{variable.name} is not an integer. Define it only through PTXWHEEL_EXPORT."
                )
            yield variable.name.removeprefix(_EXPORT), value


def read_ptx_source(ptx: str) -> tuple[Body, Target]:
    """Read a `.ptx` file that any tool may have written, and the target that it states."""
    try:
        module = PtxModule(without_comments(ptx))
        version, directive = module.header()
        needs_whole_program = trades_registers(module)
    except PtxSyntaxError as error:
        if ".target" in ptx:
            raise BuildError(f"Line {error.line}: {error}. Correct it, or make the file again.") from None
        raise BuildError(
            "It does not start with `.version` and `.target`. Give the PTX text of one module."
        ) from None
    machine, *modes = directive.arguments
    if unknown := sorted(set(modes) - {"debug", "texmode_unified"}):
        raise BuildError(f"Its `.target` has {unknown[0]}, which CUDA does not use. Make it again for CUDA.")
    if [each.arguments for each in module.directives(".address_size")] != [("64",)]:
        raise BuildError(
            "It lacks `.address_size 64`, and so has 32-bit pointers. Make it again for 64 bits."
        )
    try:
        target = parse_target(machine)
    except TargetError:
        raise BuildError(f"Its `.target {machine}` is unknown. Make it again for sm_50 or later.") from None
    # Blank lines stand for those that were cut, so that the assembler's line numbers fit the file.
    rest = module.text[directive.end :].lstrip(" \t").removeprefix("\n")
    text = "\n" * (module.text.count("\n") - rest.count("\n") - 2) + _as_ascii(rest)
    return Body(text, version, signatures(module), needs_whole_program), target


def _as_ascii(ptx: str) -> str:
    """ptxas refuses other characters even in comments."""
    return ptx.encode("ascii", errors="replace").decode()
