"""Finds the kernels that preprocessed C++ defines, for their parameter names, which PTX does not keep.

This only describes kernels, and never changes what is compiled. What it cannot read is left without a name.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

_LITERAL = r"""R"(?P<end>\w{0,16})\((?s:.*?)\)(?P=end)"|"(?:[^"\\\n]|\\.)*+"|(?<!\w)'(?:[^'\\\n]|\\.){1,8}'"""
_OUTLINE = re.compile(
    r'(?=[\n{};ne_R"\'])(?:\n#(?:(?:line)? \d+ "(?P<file>.*)")?.*'
    r"|(?P<opens>\bnamespace\b\s*+(?P<namespace>[\w:]*+)[^;{}=]{0,200}+\{"
    r'|\bextern\s*"(?P<language>C|C\+\+)"\s*\{|\{)'
    rf"|(?P<closes>\}})|(?P<ends>;)|(?P<kernel>__attribute__\(\(global\)\)|__declspec\(__global__\))|{_LITERAL})"
)
_TOKEN = re.compile(rf"\n#.*|{_LITERAL}|\w+|::|\.\.\.|->|<<|<=|\S")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_ANNOTATIONS = {"__attribute__", "__declspec", "alignas", "__launch_bounds__", "_Pragma"}
_QUALIFIERS = {
    "const",
    "volatile",
    "__restrict__",
    "__restrict",
    "struct",
    "class",
    "enum",
    "typename",
    "union",
}
_TYPE_WORDS = {"bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "void"}
_LONGEST_DECLARATION = 1 << 16


class Declaration(NamedTuple):
    name: str
    """With its namespaces, and without template arguments."""
    names: list[str]
    """Of the parameters. A pack's ends with "..."."""
    types: list[str]
    """The words of each parameter but its name, to tell overloads apart."""
    has_c_linkage: bool
    is_template: bool
    in_project: bool


def find_kernels(text: str) -> list[Declaration]:
    """Each `__global__` function that has a body."""
    kernels = []
    scopes: list[tuple[str, bool]] = [("", False)]  # the namespace's prefix, and whether linkage is C
    c_names = set()
    file, start = "", 0
    for match in _OUTLINE.finditer(text):
        prefix, c_linkage = scopes[-1]
        if match["kernel"]:
            lead = text[max(start, match.start() - _LONGEST_DECLARATION) : match.start()]
            name, parameters, has_body = _read_declarator(text, match.end())
            if c_linkage or re.search(r'\bextern\s*"C"', lead):
                c_names.add(prefix + name)
            if name and has_body:
                names, types = [item[0] for item in parameters], [item[1] for item in parameters]
                is_template = bool(re.search(r"\btemplate\b", lead))
                is_c = prefix + name in c_names and not is_template
                kernels.append(
                    Declaration(prefix + name, names, types, is_c, is_template, not os.path.isabs(file))
                )
        elif match["file"]:
            file = match["file"]
        elif match["opens"]:
            prefix += f"{match['namespace']}::" if match["namespace"] else ""
            scopes.append((prefix, match["language"] == "C" if match["language"] else c_linkage))
        elif match["closes"] and len(scopes) > 1:
            scopes.pop()
        if match["opens"] or match["closes"] or match["ends"]:
            start = match.end()
    return kernels


def _read_declarator(text: str, start: int) -> tuple[str, list[tuple[str, str]], bool]:
    """From just after `__global__`: the name, each parameter's name and type, and whether a body follows."""
    matches = _TOKEN.finditer(text, start, start + _LONGEST_DECLARATION)
    tokens = (match[0] for match in matches if not match[0].startswith("\n"))
    name, previous = "", ""
    for token in tokens:
        if token in (";", "{"):
            break
        if token == "(" and previous not in (*_ANNOTATIONS, "decltype"):
            parameters = [_read_parameter(words) for words in _split(_enclosed(tokens, token))]
            ending = next((word for word in tokens if word in (";", "{")), ";")
            return name, [item for item in parameters if item != ("", "void")], ending == "{"
        if token in _CLOSERS:
            _enclosed(tokens, token)
        elif token != "::":
            name = f"{name}::{token}" if previous == "::" else token
        previous = token
    return "", [], False


def _enclosed(tokens: Iterator[str], opener: str) -> list[str]:
    """Take the tokens up to the bracket that closes `opener`. In round brackets, `<` may be an operator."""
    inside = []
    waiting = [_CLOSERS[opener]]
    for token in tokens:
        if token == waiting[-1]:
            waiting.pop()
            if not waiting:
                break
        elif token in _CLOSERS and (token != "<" or waiting[-1] == ">"):
            waiting.append(_CLOSERS[token])
        inside.append(token)
    return inside


def _split(words: list[str]) -> Iterator[list[str]]:
    """Each parameter without its default. A bracket and its contents become one word."""
    tokens = iter(words)
    parameter: list[str] = []
    for token in tokens:
        if token == ",":
            yield parameter[: [*parameter, "="].index("=")]
            parameter = []
        else:
            parameter.append(" ".join([token, *_enclosed(tokens, token)]) if token in _CLOSERS else token)
    if parameter:
        yield parameter[: [*parameter, "="].index("=")]


def _read_parameter(words: list[str]) -> tuple[str, str]:
    words = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word not in _QUALIFIERS and not {before, word} & _ANNOTATIONS and not word.startswith("[")
    ]
    for word in words:
        # A pointer to a function or to an array has its name in brackets.
        if match := re.fullmatch(r"\( [*&] (?:\w+ )*(\w+)", word):
            return "" if match[1] in _QUALIFIERS else match[1], "*"
    if len(words) < 2 or not words[-1].isidentifier() or words[-1] in _TYPE_WORDS or words[-2] == "::":
        return "..." if "..." in words else "", " ".join(words)
    return words[-1] + ("..." if words[-2] == "..." else ""), " ".join(words[:-1])
