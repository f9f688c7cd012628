"""Makes a module of one kernel and what it calls."""

import re
from collections import defaultdict

from ptxwheel.loader.trimming.outline import NAME, Item, UnfamiliarPtxError, outline, replaced

# The compiler's own read-only data: strings, function names for `assert`, and tables. A copy is harmless.
_COMPILERS_DATA = re.compile(r"\$str|__unnamed_\d|__cudart_|__const_\$|__(?:func|PRETTY_FUNCTION|FUNCTION)__")
# A function's address means nothing in another module, and debug information refers to every function.
_NEEDS_WHOLE_MODULE = (".callprototype", ".calltargets", ".debug_info")


class Isolator:
    """Reads a module's PTX once, for any number of its kernels."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._by_name: defaultdict[str, list[Item]] = defaultdict(list)
        try:
            self._items = outline(text)
        except UnfamiliarPtxError:
            self._items = []
        if any(word in text for word in _NEEDS_WHOLE_MODULE):
            self._items = []
        for item in self._items:
            self._by_name[item.name].append(item)

    def isolate(self, symbol: str) -> str | None:
        """Return the module with no other kernel, or None if this one needs the whole module.

        It does if it uses a variable, because other kernels and `Module.write` must reach the same copy.
        """
        if symbol not in self._by_name:
            return None
        needed, unread = {symbol}, [symbol]
        while unread:
            for item in self._by_name[unread.pop()]:
                if item.kind in ("global", "const") and not _COMPILERS_DATA.match(item.name):
                    return None
                found = self._by_name.keys() & re.findall(NAME, self._text[item.start : item.end])
                unread += found - needed
                needed |= found
        return replaced(
            self._text, ((each.start, each.end, "") for each in self._items if each.name not in needed)
        )
