"""JIT-time constants, which shipped PTX holds as identifiers that it never declares."""

import re
from collections.abc import Iterator, Mapping

from ptxwheel.ptx.tokens import only_code

PREFIX = "PTXWHEEL_CONSTANT_"
# The identifier must start here. Looking back only afterwards lets the search run at the speed of `find`.
_PLACEHOLDER = re.compile(rf"{PREFIX}(?<![\w$%.]{PREFIX})([\w$]+)", re.ASCII)


def _placeholders(text: str) -> Iterator[re.Match[str]]:
    return _PLACEHOLDER.finditer(only_code(text) if _PLACEHOLDER.search(text) else "")


def constants_in(text: str) -> frozenset[str]:
    return frozenset(match[1] for match in _placeholders(text))


def put_constants(text: str, values: Mapping[str, int]) -> str:
    """Replace each placeholder by its value."""
    pieces, position = [], 0
    for match in _placeholders(text):
        pieces += [text[position : match.start()], str(values[match[1]])]
        position = match.end()
    return "".join([*pieces, text[position:]])
