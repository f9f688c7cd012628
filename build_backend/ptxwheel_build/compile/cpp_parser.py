"""Parses the kernels' declarations in preprocessed C++, for the parameter names that PTX does not keep.

A compiler gives those names only in the debug information of a second, whole compile. Its cross-reference
listing does not tell a parameter from a local variable, nor say which linkage a function has. So this parser
knows the grammar of namespaces, linkage and declarators. What it does not understand is left without a name.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel_build.compile.compiler import marked_path
from ptxwheel_build.compile.cpp_tokens import Node, nested, tokens, with_angles_nested

_ATTRIBUTES = {"__attribute__", "__declspec", "alignas", "_Pragma", "__pragma"}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict"}
_TYPE_PREFIXES = {"struct", "class", "enum", "union", "typename", "register"}
_BUILT_IN_TYPES = {
    "auto", "bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "void",
    "wchar_t", "char8_t", "char16_t", "char32_t", "__int64", "__int128", "_Complex", "__complex__",
}  # fmt: skip
TYPE_OPERATORS = {"decltype", "__decltype", "typeof", "__typeof", "__typeof__"}
_AFTER_PARAMETERS = {"{", ";", "->", "noexcept", "throw", "requires"}

Shape = list[list[str]]


class Declaration(NamedTuple):
    name: str
    """With its namespaces, and without template arguments."""
    names: list[str]
    """Of the parameters. A pack's ends with "..."."""
    shapes: list[Shape]
    """Each parameter's type as `type_shape` gives it, to tell overloads apart."""
    has_c_linkage: bool
    is_template: bool
    in_project: bool


@functools.lru_cache(maxsize=4)  # a module has the same text on most targets
def top_level(text: str) -> list[Node]:
    return nested(text)


@functools.lru_cache(maxsize=4)
def find_kernels(text: str) -> list[Declaration]:
    """Each `__global__` function that has a body."""
    return list(_kernels_in(top_level(text), "", False, set()))


def type_shape(spelling: str) -> Shape:
    """Equal for two spellings of a parameter's type that differ only in order and outermost qualifiers."""
    return _shape(with_angles_nested(nested(spelling)))


def constexpr_lines(text: str) -> set[tuple[str, int]]:
    """The file and line of each token from a `constexpr` or `consteval` to its declaration's body or end."""
    lines = set()
    is_within = False
    for word, file, line in tokens(text):
        is_within = word in ("constexpr", "consteval") or (is_within and word not in (";", "{"))
        if is_within:
            lines.add((file, line))
    return lines


def _kernels_in(scope: list[Node], prefix: str, is_c: bool, c_names: set[str]) -> Iterator[Declaration]:
    """`c_names` gathers the kernels declared with C linkage, which their later definitions inherit."""
    for whole in declarations(scope):
        nodes, is_c_here = without_attributes(whole), is_c
        while len(nodes) > 2 and nodes[0].text == "extern" and nodes[1].text in ('"C"', '"C++"'):
            nodes, is_c_here = nodes[2:], nodes[1].text == '"C"'
        words = [node.text for node in nodes if node.text != "inline"]
        if words == ["{"]:
            yield from _kernels_in(nodes[-1].inside(), prefix, is_c_here, c_names)
        elif words[:1] == ["namespace"] and words[-1] == "{":
            inner = "".join(f"{word}::" for word in words[1:-1] if word != "::")
            yield from _kernels_in(nodes[-1].inside(), prefix + inner, is_c_here, c_names)
        elif _has_global_attribute(whole) and (function := _function(with_angles_nested(nodes))):
            name, parameters = prefix + function[0], _parameters(function[1])
            is_template = words[0] == "template"
            if is_c_here and not is_template:
                c_names.add(name)
            if words[-1] == "{":
                yield Declaration(
                    name,
                    names=[parameter.name for parameter in parameters],
                    shapes=[parameter.shape for parameter in parameters],
                    has_c_linkage=name in c_names and not is_template,
                    is_template=is_template,
                    in_project=not os.path.isabs(marked_path(nodes[-1].file)),
                )


def declarations(scope: list[Node]) -> Iterator[list[Node]]:
    """Each ends with a semicolon or a body. Braces that an operator follows are an initialiser."""
    start = 0
    for end, node in enumerate(scope, 1):
        following = scope[end].text if end < len(scope) else ";"
        if node.text == ";" or (
            node.text == "{" and (following.isidentifier() or following in (";", "[", "::"))
        ):
            yield scope[start:end]
            start = end


def _has_global_attribute(nodes: list[Node]) -> bool:
    """`__attribute__((global))`, or under Visual C++ `__declspec(__global__)`."""
    lists = [after.inside() for node, after in itertools.pairwise(nodes) if node.text in _ATTRIBUTES]
    names = (each.text for inside in lists for node in inside for each in node.inside() or [node])
    return any(name in ("global", "__global__") for name in names)


def without_attributes(nodes: list[Node]) -> list[Node]:
    rest = iter(nodes)
    kept = []
    for node in rest:
        if node.text in _ATTRIBUTES:
            next(rest, None)
        elif not (node.text == "[" and [each.text for each in node.inside()] == ["["]):
            kept.append(node)
    return kept


def _function(nodes: list[Node]) -> tuple[str, list[Node]] | None:
    """The name and parameter list in `specifiers name [<arguments>] (parameters) [trailer] body`."""
    words = [node.text for node in nodes]
    for place in range(1, len(words) - 1):
        if words[place] == "(" and words[place + 1] in _AFTER_PARAMETERS:
            start = end = place - 2 if words[place - 1] == "<>" else place - 1
            while start > 1 and words[start - 1] == "::" and _is_name(words[start - 2]):
                start -= 2
            return ("".join(words[start : end + 1]), nodes[place].inside()) if _is_name(words[end]) else None
    return None


class _Parameter(NamedTuple):
    name: str
    shape: Shape


def _parameters(inside: list[Node]) -> list[_Parameter]:
    nodes = with_angles_nested(without_attributes(inside))
    if [node.text for node in nodes] == ["void"]:
        return []
    groups = itertools.groupby(nodes, lambda node: node.text == ",")
    return [
        _parameter(list(itertools.takewhile(lambda node: node.text != "=", group)))
        for is_comma, group in groups
        if not is_comma
    ]


def _parameter(nodes: list[Node]) -> _Parameter:
    name = _declared_name(nodes[_end_of_specifiers([node.text for node in nodes]) :])
    is_plain = bool(name) and nodes[-1].text == name
    return _Parameter(name, _shape(nodes[:-1] if is_plain else nodes))


def _end_of_specifiers(words: list[str]) -> int:
    """Once a type has been named, the next name is the parameter's."""
    has_type = False
    for place, (previous, word) in enumerate(itertools.pairwise(["", *words])):
        continues_a_name = word in ("::", "<>") or previous in ("::", "template", *TYPE_OPERATORS)
        if word in _QUALIFIERS or word in _TYPE_PREFIXES:
            continue
        if not (word in _BUILT_IN_TYPES or continues_a_name or (word.isidentifier() and not has_type)):
            return place
        has_type = True
    return len(words)


def _declared_name(declarator: list[Node]) -> str:
    """The name in `pointers [...] [name | (declarator)] suffixes`."""
    rest = list(itertools.dropwhile(lambda node: node.text in ("*", "&", *_QUALIFIERS), declarator))
    match [node.text for node in rest]:
        case ["..."]:
            return "..."
        case ["...", name] if _is_name(name):
            return f"{name}..."
        case [first, *suffixes] if set(suffixes) <= {"[", "(", "noexcept"}:
            if first == "(" and (inner := rest[0].inside()) and inner[0].text in ("*", "&"):
                return _declared_name(inner)
            return first if _is_name(first) else ""
    return ""


def _is_name(word: str) -> bool:
    return word.isidentifier() and not any(word in each for each in (_BUILT_IN_TYPES, TYPE_OPERATORS))


def _shape(nodes: list[Node]) -> Shape:
    levels: Shape = [[]]
    for node in nodes:
        if node.text == "*":
            levels.append([])
        else:
            levels[-1].append(" ".join(_spelling(node)))
    levels[-1] = [word for word in levels[-1] if word not in _QUALIFIERS]
    return [sorted(level) for level in levels]


def _spelling(node: Node) -> Iterator[str]:
    yield node.text
    for each in node.inside():
        yield from _spelling(each)
