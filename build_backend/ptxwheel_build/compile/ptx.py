"""Turns PTX, from a compiler or from a `.ptx` source, into a body to ship."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ptxwheel.bundle import packing
from ptxwheel.bundle.manifest import PLACEHOLDER
from ptxwheel.bundle.signature import Parameter, parse_signatures, without_comments
from ptxwheel.errors import TargetError
from ptxwheel.targets import Target, Version, parse_target
from ptxwheel_build.compile.probes import take_answers
from ptxwheel_build.errors import BuildError

_HEADER = re.compile(r"^\.version (\d{1,2})\.(\d{1,2})\n\.target .*\n", re.MULTILINE)
_FOREIGN_HEADER = re.compile(
    r"\s*+\.version\s+(\d{1,2})\.(\d{1,2})\s+\.target\s+(\w+(?:\s*,\s*\w+)*)[ \t]*\n?"
)
_SCALAR = re.compile(
    r"\n(?:\.visible |\.weak )?\.global \.align \d+ \.[usbf]\d+ ([\w$]+)(?: = (\S+))?;(?=\n)"
)
# It only tells which bytes of a wide load go unused, and would raise the floor to CUDA 12.3.
_LOAD_HINT = re.compile(r'\t\.pragma "used_bytes_mask \w+";\n')
_EXPORT = "PTXWHEEL_EXPORT_"


@dataclass(frozen=True)
class Body:
    text: str
    """The PTX after its `.version` and `.target` lines."""
    stamped_version: Version
    signatures: Mapping[str, tuple[Parameter, ...]]
    exports: Mapping[str, int] = field(default_factory=dict)
    instances: Mapping[str, str] = field(default_factory=dict)
    """The symbol of each entry of `instantiate`."""
    type_symbols: Mapping[str, str] = field(default_factory=dict)
    """For each `extern "C"` kernel, a symbol that spells its type."""

    @functools.cached_property
    def digest(self) -> str:
        return packing.digest(self.text)

    @functools.cached_property
    def placeholders(self) -> frozenset[str]:
        return frozenset(re.findall(PLACEHOLDER, self.text))

    @property
    def needs_whole_program(self) -> bool:
        """Linkers drop `setmaxnreg`, and then spill."""
        return "setmaxnreg." in self.text


def read_body(ptx: str) -> Body:
    """Read what a compiler wrote."""
    header = _HEADER.search(ptx)
    if header is None:
        raise BuildError("The compiler gave no PTX. Remove from `options` whatever asks for other output.")
    text = ptx[header.end() :].replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
    text, instances, type_symbols = take_answers(_LOAD_HINT.sub("", text))
    exports = {}

    def prune(match: re.Match[str]) -> str:
        """The compiler keeps every `constexpr` as a variable, which would take device memory at each load."""
        name, value = match.groups()
        if name.startswith(_EXPORT):
            if not re.fullmatch(r"-?[0-9]{1,20}", value or "0"):
                raise BuildError(f"{name} is not an integer. Define it only through PTXWHEEL_EXPORT.")
            exports[name.removeprefix(_EXPORT)] = int(value or 0)
        return match[0] if re.compile(rf"{re.escape(name)}(?![\w$])").search(text, match.end()) else ""

    pruned = _as_ascii(_SCALAR.sub(prune, text))
    # The compiler starts each entry on its own line, so the code between entries need not be read.
    signatures = parse_signatures("\n".join(re.findall(r"\.entry [\w$]+\([^()]*\)", pruned)))
    return Body(pruned, (int(header[1]), int(header[2])), signatures, exports, instances, type_symbols)


def read_ptx_source(ptx: str) -> tuple[Body, Target]:
    """Read a `.ptx` file that any tool may have written, and the target that it states."""
    code = without_comments(ptx)
    header = _FOREIGN_HEADER.match(code)
    if header is None:
        raise BuildError("It does not start with `.version` and `.target`. Give the PTX text of one module.")
    machine, *modes = re.split(r"\s*,\s*", header[3])
    if unknown := sorted(set(modes) - {"debug", "texmode_unified"}):
        raise BuildError(f"Its `.target` has {unknown[0]}, which CUDA does not use. Make it again for CUDA.")
    if not re.search(r"\.address_size\s+64\b", code):
        raise BuildError(
            "It lacks `.address_size 64`, and so has 32-bit pointers. Make it again for 64 bits."
        )
    try:
        target = parse_target(machine)
    except TargetError:
        raise BuildError(f"Its `.target {machine}` is unknown. Make it again for sm_50 or later.") from None
    # Blank lines stand for those that were cut, so that the assembler's line numbers fit the file.
    text = "\n" * (header[0].count("\n") - 2) + _as_ascii(code[header.end() :])
    return Body(text, (int(header[1]), int(header[2])), parse_signatures(text)), target


def _as_ascii(ptx: str) -> str:
    """ptxas refuses other characters even in comments."""
    return ptx.encode("ascii", errors="replace").decode()
