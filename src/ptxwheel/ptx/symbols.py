"""The names in C++ symbols."""

import re


def plain_name(symbol: str) -> str:
    """The namespaces and the name at the start of a symbol."""
    start = re.match(r"_Z(N?)L?", symbol)
    parts: list[str] = []
    rest = symbol[start.end() :] if start else ""
    while (length := re.match(r"\d{1,4}", rest)) and start and (start[1] or not parts):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts) or symbol


def variable_name(symbol: str) -> str:
    """A variable of a function has its name last, after the function's symbol and an E."""
    symbol = symbol.partition("$file")[0]  # the backend's mark on a static variable
    for length in re.finditer(r"E(\d{1,4})", symbol) if symbol.startswith("_ZZ") else ():
        name, rest = symbol[length.end() :][: int(length[1])], symbol[length.end() + int(length[1]) :]
        if len(name) == int(length[1]) and re.fullmatch(r"(_\d|__\d+_)?(_\$_\d+)?", rest):
            return name
    return re.sub(r"\b(_GLOBAL__N_|_INTERNAL_)\w+::", "", plain_name(symbol))
