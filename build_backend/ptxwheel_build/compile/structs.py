"""Finds the classes that a project defines in preprocessed C++, and the names that may be their fields.

The compiler decides which of those names a class has, and where. So a name too many does no harm.
"""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel_build.compile.compiler import marked_path
from ptxwheel_build.compile.cpp_parser import TYPE_OPERATORS, declarations, without_attributes
from ptxwheel_build.compile.cpp_tokens import Node, with_angles_nested

_CLASS_KEYS = ("struct", "class")
_ACCESS = ("public", "protected", "private")
_AFTER_A_FIELD = (";", ",", "[", "=", "{", ":")
_NO_FIELD = {"using", "typedef", "static", "friend", "static_assert", "operator"}
_KEYWORDS = {
    "const",
    "volatile",
    "noexcept",
    "override",
    "final",
    "struct",
    "class",
    "union",
    "enum",
    "mutable",
}


class Struct(NamedTuple):
    name: str
    """With its namespaces, but without template arguments or an enclosing class."""
    fields: list[str]
    bases: list[str]
    is_open: bool
    """False if a field, such as a private one or a bit-field, could lie unseen where padding would."""
    is_nameable: bool
    """Whether `name` alone is a type at the end of the file."""


def find_structs(scope: list[Node], prefix: str = "") -> Iterator[Struct]:
    for whole, following in itertools.pairwise([*declarations(scope), [Node("")]]):
        if all(node.text != "{" or os.path.isabs(marked_path(node.file)) for node in whole):
            continue
        nodes = without_attributes(whole)
        words = [node.text for node in nodes if node.text != "inline"]
        if words[-1:] == ["{"] and words[0] in ("namespace", "extern") and "(" not in words:
            inner = "".join(f"{word}::" for word in words[1:-1] if word.isidentifier())
            yield from find_structs(nodes[-1].inside(), prefix + inner)
        else:
            yield from _defined(nodes, following[0].text, prefix, is_nameable=True)


def _defined(nodes: list[Node], following: str, prefix: str, *, is_nameable: bool) -> Iterator[Struct]:
    """`following` is the word after the body, as in `typedef struct { ... } Name;`."""
    nodes = with_angles_nested(nodes)
    words = [node.text for node in nodes]
    head = words[: words.index("{")] if "{" in words else []
    key = next((place for place, word in enumerate(head) if word in _CLASS_KEYS), None)
    if key is None or {"(", "=", "enum"} & set(head):
        return
    named, _, inherited = f" {' '.join(head[key + 1 :])}".partition(" : ")
    name = _last_name(named.removesuffix(" final")) or (following if head[0] == "typedef" else "")
    bases = [_last_name(each) for each in inherited.split(",") if each]
    is_public = head[key] == "struct"
    is_open = not {"private", "protected", "virtual"} & set(head)
    is_open &= is_public or head.count("public") == len(bases)
    fields: list[str] = []
    members = [
        with_angles_nested(without_attributes(each)) for each in declarations(nodes[len(head)].inside())
    ]
    for member, after in itertools.pairwise([*members, [Node(";")]]):
        while len(member) > 1 and member[0].text in _ACCESS and member[1].text == ":":
            is_public, member = member[0].text == "public", member[2:]
        yield from _defined(member, "", "", is_nameable=False)
        names = _field_names(member, after[0].text if after else "")
        is_open &= names is not None and (is_public or not names)
        fields += names or ()
    yield Struct(prefix + name, fields, bases, is_open, is_nameable and bool(name) and "template" not in head)


def _last_name(text: str) -> str:
    return next(filter(str.isidentifier, reversed(text.split())), "")


def _field_names(member: list[Node], following: str) -> list[str] | None:
    """None for a field that the compiler cannot be asked about by name."""
    words = [node.text for node in member]
    if words in (["struct", "{"], ["union", "{"]) and following == ";":
        return None
    defines_a_type = words[-1:] == ["{"] and words[0] in ("struct", "class", "enum", "union")
    if defines_a_type or words[:1] == ["template"] or _NO_FIELD & set(words):
        return []
    names: list[str] = []
    is_value = False
    for before, node, after in zip(["", *words], member, words[1:], strict=False):
        word = node.text
        is_value = word == "=" or (is_value and word != ",")
        if is_value:
            continue
        if word == "(" and before not in TYPE_OPERATORS:
            is_function = after not in ("(", "[") and not any(n.text in "*&" for n in node.inside()[:1])
            return names if is_function else None
        if word.isidentifier() and word not in _KEYWORDS and after in _AFTER_A_FIELD:
            if after == ":" or before == "&":
                return None
            names.append(word)
    return names
