"""Turns the compiler's output into a body to ship, and reads from it what the manifest records."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ptxwheel.bundle import packing
from ptxwheel.bundle.manifest import PLACEHOLDER
from ptxwheel.bundle.signature import Parameter, parse_signatures
from ptxwheel.targets import Version
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE
from ptxwheel_build.errors import BuildError

_HEADER = re.compile(r"^\.version (\d+)\.(\d+)\n\.target .*\n", re.MULTILINE)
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
    exports: Mapping[str, int]

    @functools.cached_property
    def digest(self) -> str:
        return packing.digest(self.text)

    @functools.cached_property
    def signatures(self) -> dict[str, tuple[Parameter, ...]]:
        # The compiler starts each entry on its own line, so the code between entries need not be read.
        return parse_signatures("\n".join(re.findall(r"\.entry [\w$]+\([^()]*\)", self.text)))

    @functools.cached_property
    def placeholders(self) -> frozenset[str]:
        return frozenset(re.findall(PLACEHOLDER, self.text))

    @property
    def needs_whole_program(self) -> bool:
        """Linkers drop `setmaxnreg`, and then spill."""
        return "setmaxnreg." in self.text


def read_body(ptx: str) -> Body:
    header = _HEADER.search(ptx)
    if header is None:
        raise BuildError("The compiler gave no PTX. Remove from `options` whatever asks for other output.")
    text = ptx[header.end() :].replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
    text = _LOAD_HINT.sub("", text)
    exports = {}

    def prune(match: re.Match[str]) -> str:
        """The compiler keeps every `constexpr` as a variable, which would take device memory at each load."""
        name, value = match.groups()
        if name.startswith(_EXPORT):
            exports[name.removeprefix(_EXPORT)] = int(value or 0)
        return match[0] if re.compile(rf"{re.escape(name)}(?![\w$])").search(text, match.end()) else ""

    # ptxas refuses other characters even in comments.
    pruned = _SCALAR.sub(prune, text).encode("ascii", errors="replace").decode()
    return Body(pruned, (int(header[1]), int(header[2])), exports)


def source_names(symbols: Iterable[str]) -> dict[str, str]:
    """Each kernel's name as its source spells it. Only overloads keep their parameter types."""
    full = {symbol: _demangled(symbol) for symbol in symbols}
    short = {symbol: _without_parameters(name) for symbol, name in full.items()}
    uses = Counter([*short.values(), *(full[symbol] for symbol in full if full[symbol] != short[symbol])])
    return {
        symbol: next((name for name in (short[symbol], full[symbol]) if uses[name] == 1), symbol)
        for symbol in full
    }


def _demangled(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    try:
        import pycxxfilt
    except ImportError:
        raise BuildError(f"pycxxfilt is not installed. {INSTALL_ADVICE}") from None
    try:
        name: str = pycxxfilt.demangle(symbol) or symbol
    except ValueError:
        return symbol
    return re.sub(r"\(anonymous namespace\)::|\b_INTERNAL\w+::", "", name).removeprefix("void ")


def _without_parameters(name: str) -> str:
    depth = 0
    for index in reversed(range(len(name)) if name.endswith(")") else ()):
        depth += {")": 1, "(": -1}.get(name[index], 0)
        if depth == 0:
            return name[:index]
    return name
