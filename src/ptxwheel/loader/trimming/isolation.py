"""Makes a module of one kernel and what it calls."""

import re
from collections import defaultdict

from ptxwheel.loader.trimming.outline import NAME, Item, UnfamiliarPtxError, outline, replaced

# The compiler's own read-only data: strings, function names for `assert`, and tables. A copy is harmless.
_COMPILERS_DATA = re.compile(r"\$str|__unnamed_\d|__cudart_|__const_\$|__(?:func|PRETTY_FUNCTION|FUNCTION)__")
_INDIRECT_CALL = (".callprototype", ".calltargets")


class Isolator:
    """Reads a module's PTX once, for any number of its kernels."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._by_name: defaultdict[str, list[Item]] = defaultdict(list)
        try:
            self._items = outline(text)
        except UnfamiliarPtxError:
            self._items = []
        bounds = [0, *(end for item in self._items for end in (item.start, item.end)), len(text)]
        if any(
            ".debug_info" in text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True)
        ):
            self._items = []  # debug information refers to every function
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
        kept = [item for item in self._items if item.name in needed]
        # A function's address means nothing in another module, and any kept function's could be handed on.
        has_functions = any(item.kind == "func" and item.body < item.end for item in kept)
        searched = self._items if has_functions else kept
        if any(
            self._text.find(word, each.start, each.end) >= 0 for each in searched for word in _INDIRECT_CALL
        ):
            return None
        removals = [(each.start, each.end, "") for each in self._items if each.name not in needed]
        return replaced(self._text, removals, lines_matter_until=kept[-1].end)
