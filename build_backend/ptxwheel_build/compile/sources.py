"""Gathers a source file and every project header that it may include.

The compiler gets them in memory, named relative to the project, and sees no other file of the project. So
nothing untracked can reach the PTX, and no path of the building machine does.
"""

import functools
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ptxwheel_build.config.kernel_spec import KernelSpec
from ptxwheel_build.config.text import decode, read_bytes
from ptxwheel_build.errors import BuildError

_HEADER_NAME = r"""(?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>)"""
_DIRECTIVE = r"^(?:[ \t]|/\*.*?\*/)*#[ \t]*include\b[ \t]*"
_INCLUDE = re.compile(rf"(?P<lead>{_DIRECTIVE}|\b__has_include[ \t]*\([ \t]*){_HEADER_NAME}", re.MULTILINE)
_COMPUTED_INCLUDE = re.compile(rf"""{_DIRECTIVE}[^"<\s]""", re.MULTILINE)


def in_memory(name: str) -> str:
    """NVRTC looks on disk beside each file that it reads, so it is told of a folder that is not there."""
    return f"ptxwheel.memory/{name}"


@dataclass
class _File:
    text: str = ""
    includes: list[str] = field(default_factory=list)
    foreign: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)
    computes_includes: bool = False


@dataclass(frozen=True, eq=False)
class Sources:
    """One translation unit."""

    main: str
    files: dict[str, str]
    """The text of `main` and of each header, by the name that the compiler will ask for."""
    foreign: frozenset[str]
    """Included names that are not the project's: the toolkit's, or missing."""
    computes_includes: bool

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.main, self.files], sort_keys=True).encode()).hexdigest()


class SourceTree:
    """The files of one kernel. Each is read once, so an edit during a build cannot mix two versions."""

    def __init__(self, root: Path, kernel: KernelSpec) -> None:
        self._root = root
        self._include = [folder.relative_to(root).as_posix() for folder in kernel.include]
        self._files: dict[str, _File] = {}
        self._units: dict[Path, Sources] = {}
        self.digests: dict[str, str | None] = {}
        """Each file that was read, and as None each that was looked for and would have been used."""

    def sources(self, source: Path) -> Sources:
        """Conditionals are not evaluated: a header that might be included counts."""
        if source not in self._units:
            main = source.relative_to(self._root).as_posix()
            reached: dict[str, _File] = {}
            waiting = [main]
            while waiting:
                if (name := waiting.pop()) not in reached:
                    reached[name] = self._file(name)
                    waiting += reached[name].includes
            files = reached.values()
            stubs = {
                alias: f'#include "{in_memory(name)}"\n'
                for file in files
                for alias, name in file.aliases.items()
            }
            self._units[source] = Sources(
                main,
                stubs
                | {in_memory(name): f'#line 1 "{name}"\n{file.text}\n' for name, file in reached.items()},
                frozenset(name for file in files for name in file.foreign),
                any(file.computes_includes for file in files),
            )
        return self._units[source]

    def _file(self, name: str) -> _File:
        if name not in self._files:
            data = read_bytes(self._root / name, name)
            self.digests[name] = hashlib.sha256(data).hexdigest()
            file = _File()
            text = decode(data, name)
            file.text = _INCLUDE.sub(lambda match: self._respell(match, name, file), text)
            if _COMPUTED_INCLUDE.search(text):
                # A macro may name anything, so everything within reach counts.
                file.computes_includes = True
                for folder in reversed([posixpath.dirname(name), *self._include]):
                    file.aliases.update(self._text_files(folder))
                file.includes += file.aliases.values()
            self._files[name] = file
        return self._files[name]

    def _respell(self, match: re.Match[str], includer: str, file: _File) -> str:
        """Make a directive name its header from the project's root, as the in-memory copy is named."""
        wanted = match["quoted"] or match["angled"]
        folders = [posixpath.dirname(includer), *self._include] if match["quoted"] else self._include
        for folder in [""] if os.path.isabs(wanted) else folders:
            name = posixpath.normpath(posixpath.join(folder, wanted.replace("\\", "/")))
            outside = os.path.isabs(name) or name.startswith("../")
            if not os.path.isfile(self._root / name):
                if not outside:
                    self.digests[name] = None
            elif not outside:
                file.includes.append(name)
                return f'{match["lead"]}"{in_memory(name)}"'
            elif "#" in match["lead"]:
                # Left to the compiler, which knows whether this line is reached.
                problem = "is outside the project or has an absolute path. Include a copy inside the project."
                return f'{match["lead"].rpartition("#")[0]}#error "{wanted}" {problem}'
        file.foreign.add(wanted)
        return match[0]

    def _text_files(self, folder: str) -> Iterator[tuple[str, str]]:
        """The name of each from `folder`, and from the root."""
        for path in sorted((self._root / folder).rglob("*")):
            alias = path.relative_to(self._root / folder).as_posix()
            if path.is_file() and "/." not in f"/{alias}" and path.suffix not in (".toml", ".md", ".py"):
                try:
                    decode(read_bytes(path, alias), alias)
                except BuildError:
                    continue
                yield alias, path.relative_to(self._root).as_posix()
