"""What the build learns from the preprocessor's output for one source and one target."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ptxwheel_build.compile.compiler import marked_path
from ptxwheel_build.compile.cpp_parser import Declaration, find_kernels, top_level
from ptxwheel_build.compile.structs import Struct, find_structs
from ptxwheel_build.compile.toolchain import OWN_HEADERS, own_headers

_MARKER = re.compile(r'\n#(?:line)? (\d+) "(.*)".*')
# The same text means other code on another target: built-in functions that older GPUs emulate, and a pragma
# whose macros the preprocessor leaves for later.
_TARGET_DEPENDENT = re.compile(
    r"\b(?:__v(?!olatile|a_)[a-z]\w*|__nvvm_\w+|__nv_\w+|__builtin_nv\w+)\s*\("
    r'|_Pragma\s*\(\s*"\s*unroll\b[^"]*[A-Za-z_]'
)


class Preprocessed(NamedTuple):
    digest: str
    """Of the text, without its line markers and without this machine's paths."""
    project_files: list[str]
    """The files that were read by a relative path."""
    other_files: list[str]
    """The files that were read from outside the toolchain and the libraries."""
    own_headers: list[str]
    """Those of ptxwheel's headers that were read."""
    depends_on_target: bool
    kernels: list[Declaration]
    structs: list[Struct]

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Preprocessed":
        self = cls(*json.loads(data))
        return self._replace(
            kernels=[Declaration(*fields) for fields in self.kernels],
            structs=[Struct(*fields) for fields in self.structs],
        )


def read_preprocessed(text: str, known_folders: Iterable[Path], *, with_structs: bool = True) -> Preprocessed:
    """The working folder must be the one that the preprocessor had."""
    prefixes = tuple(sorted((f"{folder}{os.sep}" for folder in known_folders), key=len, reverse=True))
    paths = {marked_path(name) for line, name in _MARKER.findall(text) if line == "1"}
    files = sorted(path for path in paths if not path.startswith(prefixes) and os.path.isfile(path))
    code = re.sub(r"\n+", "\n", _MARKER.sub("", text))
    for prefix in prefixes:
        code = code.replace(prefix.replace(os.sep, "/"), "")
    return Preprocessed(
        digest=hashlib.sha256(os.fsencode(code)).hexdigest(),
        project_files=[Path(path).as_posix() for path in files if not os.path.isabs(path)],
        other_files=[path for path in files if os.path.isabs(path)],
        own_headers=sorted(name for name in own_headers() if os.path.normpath(OWN_HEADERS / name) in paths),
        depends_on_target=bool(_TARGET_DEPENDENT.search(code)),
        kernels=find_kernels(text),
        structs=list(find_structs(top_level(text))) if with_structs else [],
    )
