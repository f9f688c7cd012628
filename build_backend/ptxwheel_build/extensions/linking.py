"""Links an extension's objects with the runtime, and finds the oldest Linux that can load the result."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ptxwheel_build.compile.names import demangled
from ptxwheel_build.console import listed
from ptxwheel_build.errors import BuildError
from ptxwheel_build.extensions.tools import RUNTIME, Tools, module_function

_INTERFACE = 1
"""Raise it, here and in ptxwheel.host.extension, when the runtime asks Python for something new."""
_IMPORTED = r"(cublas|cusparse|cusolver|curand|cufft)[A-Z]\w+|cuProfilerSt(art|op)|ptxwheelPython\w+"
_OF_PYTHON = r"_?Py\w+"
_MOST_NAMES = 20

# The newest symbol versions that each manylinux policy allows, by its glibc's minor.
_POLICIES = {
    17: {"GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 8, 0)},
    24: {"GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 10), "GCC": (4, 8, 0)},
    28: {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    31: {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    34: {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    35: {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    39: {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}


class Linked(NamedTuple):
    data: bytes
    glibc: int | None
    """The minor of its manylinux tag. None if the compiler's libraries are newer than any policy."""


class _Symbol(NamedTuple):
    kind: str
    binding: str
    section: str
    name: str


def link(tools: Tools, objects: Sequence[bytes], identity: Mapping[str, object], imported: str) -> Linked:
    """A first link shows which functions are exported and which are missing, after unused code is dropped."""
    folder, name = tools.scratch, str(identity["name"])
    paths = [folder / f"{number}.o" for number in range(len(objects))]
    for path, code in zip(paths, objects, strict=True):
        path.write_bytes(code)
    (folder / "exports").write_text("{ local: _Z*; __device_stub_*; };\n")
    output = folder / "library.so"
    command = [
        *(tools.compiler, "-shared", "-s", *map(str, paths), str(RUNTIME / "x86_64.S"), f"-I{folder}"),
        *("-Wl,--gc-sections,-Bsymbolic,--as-needed,--build-id=none", "-pthread", "-ldl", "-o", str(output)),
        *("-Xlinker", f"--version-script={folder / 'exports'}"),
        *("-fuse-ld=bfd", "-T", str(RUNTIME / "start.ld"), "-Wl,-init,ptxwheel_loaded"),
    ]
    readelf = tools.run([tools.compiler, "-print-prog-name=readelf"])

    def link_with(lines: Iterable[str]) -> str:
        record = listed(json.dumps({**identity, "interface": _INTERFACE}).encode())
        always = f"IDENTITY {record}", f"MODULE {module_function(name)}"
        (folder / "symbols.inc").write_text("\n".join([*always, *lines, ""]))
        tools.run(command)
        return tools.run([readelf, "--wide", "--dyn-syms", "--version-info", str(output)])

    rows = re.findall(r"(?m)^\s*\d+: \w+\s+\w+ (\w+)\s+(\w+)\s+\w+\s+(\w+) (\S+)", link_with([]))
    symbols = [_Symbol(*row) for row in rows if "@" not in row[3]]
    missing = sorted(each.name for each in symbols if each.section == "UND" and each.binding != "WEAK")
    of_driver = set(re.findall(r"\bcu[A-Z]\w+", tools.cuda_header("cuda.h")))
    imports = [each for each in missing if each in of_driver or re.fullmatch(f"{_IMPORTED}|{imported}", each)]
    if unknown := [each for each in missing if each not in imports and not re.fullmatch(_OF_PYTHON, each)]:
        raise BuildError(_undefined(name, unknown, tools))
    exported = sorted(
        each.name for each in symbols if each.section != "UND" and each.kind in ("FUNC", "IFUNC")
    )
    description = link_with(
        [
            *(f"IMPORT {each}" for each in imports),
            *(f"GUARD {each}" for each in exported if not each.startswith("PyInit_")),
        ]
    )
    return Linked(output.read_bytes(), _oldest_glibc(description))


def _undefined(extension: str, symbols: list[str], tools: Tools) -> str:
    of_runtime = [name for name in symbols if re.match(r"(__)?cuda[A-Z]", name)]
    others = [demangled(name) for name in symbols if name not in of_runtime]
    sentences = []
    if of_runtime:
        sentences.append(
            f"{extension} calls {listed(of_runtime, _MOST_NAMES)}, which ptxwheel's CUDA runtime lacks. "
            "Leave that code out of `sources`, or use the driver's function for it, which needs a GPU."
        )
    if others:
        sentences.append(
            f"{extension} uses {listed(others, _MOST_NAMES)}, which none of its `sources` defines. Add the "
            "file that does. No library can be linked but those of C, C++, Python, torch and CUDA."
        )
    return "\n".join(filter(None, [*sentences, tools.hint("\n".join(sentences))]))


def _oldest_glibc(description: str) -> int | None:
    needs = [
        (family, tuple(map(int, version.split("."))))
        for family, version in re.findall(r"Name: (GLIBC|GLIBCXX|CXXABI|GCC)_([\d.]+)\s", description)
    ]
    of_glibc = [version[1] for family, version in needs if family == "GLIBC"]
    policies = [
        minor
        for minor, allowed in _POLICIES.items()
        if all(version <= allowed[family] for family, version in needs if family in allowed)
    ]
    if not (of_glibc and policies):
        return None
    needed = max(*of_glibc, policies[0], 36 * ("GLIBC_ABI_DT_RELR" in description))
    # auditwheel knows every minor from 34 on, and before that only some.
    return needed if needed >= 34 else min(minor for minor in policies if minor >= needed)
