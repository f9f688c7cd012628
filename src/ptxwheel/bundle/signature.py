"""The parameter lists of the kernels in a PTX text."""

import re
from typing import Literal, NamedTuple

from ptxwheel.errors import BundleError

Kind = Literal["integer", "float", "struct"]

# One that is never closed runs to the end, or each of many would be searched to the end.
_STRING_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)'
_ENTRY = r"\.entry\s++([\w$%]+)\s*(?:\(([^()]*+)(\)?))?"
# An `.align` after the type belongs to `.ptr`: it describes the memory pointed to, not the parameter.
_PARAMETER = (
    r"\.param\s*+(?:\.align\s+(?P<alignment>[1-9]\d{0,5})\s*+)?\.(?P<letter>[busf])(?P<bits>8|16|32|64|128)\b"
    r"\s*+(?:\.ptr\s*+(?:\.(?:global|shared|const|local)\s*+)?(?:\.align\s+\d+)?\s*+)?"
    r"[\w$%]+\s*+(?:\[\s*+(?P<count>\d{1,9})\s*+\])?"
)


class Parameter(NamedTuple):
    """One kernel parameter, and its place in the parameter block.

    PTX does not tell signed from unsigned, nor a pointer from a 64-bit integer: all are "integer".
    Anything of class type, `__half` included, is a "struct".
    """

    kind: Kind
    size: int
    alignment: int
    offset: int


def parse_signatures(ptx: str) -> dict[str, tuple[Parameter, ...]]:
    """Map the symbol of each `.entry` to its parameters."""
    code = re.sub(_STRING_OR_COMMENT, " ", ptx)
    signatures = {}
    for match in re.finditer(_ENTRY, code):
        symbol, parameters, closing = match.groups()
        if closing == "":
            raise BundleError(f"Kernel {symbol} has a parameter list that is never closed. Correct its PTX.")
        signatures[symbol] = _parse_parameters(symbol, parameters or "")
    return signatures


def without_comments(ptx: str) -> str:
    """The same lines, with strings kept."""
    return re.sub(
        _STRING_OR_COMMENT,
        lambda match: match[0] if match[0][0] == '"' else "\n" * match[0].count("\n") or " ",
        ptx,
    )


def block_size(parameters: tuple[Parameter, ...]) -> int:
    """The bytes from the start of the first parameter to the end of the last."""
    return parameters[-1].offset + parameters[-1].size if parameters else 0


def _parse_parameters(symbol: str, text: str) -> tuple[Parameter, ...]:
    parameters = []
    end = 0
    for declaration in text.split(",") if text.strip() else ():
        match = re.fullmatch(_PARAMETER, declaration.strip())
        if not match:
            raise BundleError(
                f"Kernel {symbol} has a parameter that ptxwheel cannot pass: {declaration.strip()[:200]!r}. "
                "Use numbers, pointers and structs."
            )
        element_size = int(match["bits"]) // 8
        alignment = int(match["alignment"] or element_size)
        size = element_size * int(match["count"] or 1)
        kind: Kind = "struct" if match["count"] else "float" if match["letter"] == "f" else "integer"
        offset = -(-end // alignment) * alignment
        parameters.append(Parameter(kind, size, alignment, offset))
        end = offset + size
    return tuple(parameters)
