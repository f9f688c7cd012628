"""Copies the project files that a source could include into a snapshot, which the compiler then works in.

Nothing here decides what an include means. The snapshot has every file that any directive might name, under
any condition, and the compiler's own preprocessor chooses among them. A library may include a header of the
project that no directive here names, so each of those is an `#error` in the snapshot, and cannot be skipped.

The snapshot keeps the paths of the building machine out of the PTX, and an edit during a build cannot mix two
versions of a file. An sdist holds the same files.
"""

import functools
import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ptxwheel_build.config.kernel_spec import KernelSpec, ModuleSpec
from ptxwheel_build.config.text import decode, read_bytes
from ptxwheel_build.errors import BuildError

# Loose on purpose: a match in a comment only copies one file too many. No match consumes the name, which in a
# comment could run on into a real directive.
_INCLUDE = re.compile(
    r"(?P<lead>(?:#|%:|\*/)[^\S\n]*(?:include(?:_next)?|import)\b|\b__has_include(?:_next)?\b)"
    r'(?=(?:[^\S\n]|\()*(?:"(?P<quoted>[^"\n]{1,4096})"|<(?P<angled>[^<>\n]{1,4096})>)|)'
)
# These are directives for certain, unless a raw string has begun or they are in a comment.
_PLAIN_INCLUDE = re.compile(
    r'(?m)^(?<!\\\n)[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^<>\n]+)>)'
)
_RAW_STRING = re.compile(r'\b(?:u8|[uUL])?R"[^\s()\\]{0,16}\(')
_MACRO_LINE = re.compile(r"(?m)(?:#|%:|\*/)[^\S\n]*(?:define|(?:el)?if(?:n?def)?|include)\b.*")
_POSSIBLE_PATH = re.compile(r'"([^"\n]{1,4096})"|(?<![\w./-])([\w./-]{1,4096})')
# Slang's `import a.b_c;` may mean a/b_c.slang or a/b-c.slang. This too is loose.
_SLANG_IMPORT = re.compile(r'\b(?:(?:__)?import|__include)\b(?=(?:\s|/\*.*?\*/)*(?:"([^"\n]+)"|([\w.\s]+)))')
_HEADER_SUFFIXES = (
    "", ".h", ".hh", ".hpp", ".hxx", ".cuh", ".cu", ".c", ".cc", ".cpp", ".inc", ".inl", ".ipp", ".tpp",
)  # fmt: skip
_OUTSIDE = "is outside the project or has an absolute path. Include a copy inside the project."
_UNTRACKED = (
    "is included in a way that the build cannot follow, so an sdist would lack it. Name it in an #include of "
    "the source, under #if 0 if need be. If it only has the name of another header, rename it."
)
_LARGEST_UNNAMED_HEADER = 16 << 20


@dataclass
class _File:
    text: str = ""
    digest: str = ""
    """Of `text`."""
    named: list[str] = field(default_factory=list)
    """The project files that its directives might mean."""
    computes_a_name: bool = False
    """True if a macro, or anything else that is not a plain name, follows `#include`."""
    macro_lines: list[str] = field(default_factory=list)
    """The directives that define or expand macros."""


class Reach(NamedTuple):
    files: set[str]
    """The project files that a module could use."""
    digest: str
    """Of all in the snapshot that the compiler could see for that module."""


class SourceTree:
    """The files of one kernel, named from the project's root. Each is read once."""

    def __init__(self, root: Path, kernel: KernelSpec) -> None:
        self._root = root
        self.include = [self.name_of(folder) for folder in kernel.include]
        self.digests: dict[str, str | None] = {}
        """Each file that was read, and as None each absent file that a directive might come to mean."""
        self._files: dict[str, _File] = {}
        self._binaries: dict[str, bytes] = {}
        self._folders = set(self.include)
        self._reached: dict[tuple[str, ...], set[str]] = {}

    def name_of(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def text(self, name: str) -> str:
        return self._files[name].text

    def binary(self, name: str) -> bytes:
        return self._binaries[name]

    def add(self, module: ModuleSpec) -> Reach:
        """Read all the files that `module` could use."""
        sources = [self.name_of(path) for path in module.sources]
        if module.is_ptx:
            self._files[sources[0]] = _File(self._read(sources[0]))
            return Reach(set(sources), self.digest_of(sources))
        if module.source.suffix == ".spv":
            self._binaries[sources[0]] = self._read_bytes(sources[0])
            return Reach(set(sources), self.digest_of(sources))
        reached = self._reach(*sources)
        macros = " ".join([*module.defines.values(), *module.options.compiler])
        while more := self._named_by_macros(reached, macros) - reached:
            reached = self._reach(*sorted(reached | more))
        texts = [(name, self._files[name].digest) for name in sorted(reached)]
        return Reach(reached, _digest([texts, self._searchable]))

    def words_in_directives(self, names: Iterable[str]) -> set[str]:
        return {
            word for name in names for line in self._files[name].macro_lines for word in re.split(r"\W", line)
        }

    def digest_of(self, names: Iterable[str]) -> str:
        return _digest([(name, self.digests[name]) for name in sorted(names)])

    def write_snapshot(self, snapshot: Path) -> None:
        """Kernels share a snapshot, and one may use what another does not."""
        for folder in self._folders | set(map(posixpath.dirname, [*self._files, *self._searchable])):
            (snapshot / folder).mkdir(parents=True, exist_ok=True)
        for name, file in self._files.items():
            (snapshot / name).write_bytes(f"{file.text}\n".encode())
        for name in self._searchable:
            if not (snapshot / name).exists():
                (snapshot / name).write_bytes(f"#error This header {_UNTRACKED}\n".encode())

    @functools.cached_property
    def _searchable(self) -> list[str]:
        """The headers that any file, a library's too, could find in the `include` folders."""
        names, seen = set(), set()
        for folder in self.include:
            for parent, children, files in os.walk(self._root / folder, followlinks=True):
                real = (folder, os.path.realpath(parent))
                is_a_loop_or_an_environment = real in seen or "pyvenv.cfg" in files
                seen.add(real)
                children[:] = (
                    [] if is_a_loop_or_an_environment else sorted(c for c in children if c[0] != ".")
                )
                lead = self.name_of(Path(parent))
                names |= {
                    posixpath.normpath(f"{lead}/{name}")
                    for name in files
                    if name[0] != "." and os.path.splitext(name)[1] in _HEADER_SUFFIXES
                }
        return sorted(names)

    def _reach(self, *start: str) -> set[str]:
        if start not in self._reached:
            reached: set[str] = set()
            waiting = list(start)
            while waiting:
                if (name := waiting.pop()) not in reached:
                    reached.add(name)
                    waiting += self._file(name).named
            self._reached[start] = reached
        return self._reached[start]

    def _read(self, name: str) -> str:
        return decode(self._read_bytes(name), name)

    def _read_bytes(self, name: str) -> bytes:
        data = read_bytes(self._root / name, name)
        self.digests[name] = hashlib.sha256(data).hexdigest()
        return data

    def _file(self, name: str) -> _File:
        if name not in self._files:
            text = self._read(name)
            file = self._files[name] = _File()
            folders = [posixpath.dirname(name), *self.include]
            spliced = re.sub(r"\\[ \t]*\n", "", text)
            for match in _INCLUDE.finditer(spliced):
                if wanted := match["quoted"] or match["angled"]:
                    file.named += self._candidates(wanted, folders if match["quoted"] else self.include)
                else:
                    file.computes_a_name |= _follows_only_comments(match)
            if not name.endswith((".cu", ".cuh")):
                for wanted in _imported_files(spliced):
                    file.named += self._candidates(wanted, folders)
            file.macro_lines = _MACRO_LINE.findall(spliced)
            certain = raw.start() if (raw := _RAW_STRING.search(text)) else len(text)
            portable = _PLAIN_INCLUDE.sub(lambda match: self._made_portable(match, folders), text[:certain])
            file.text = portable + text[certain:]
            file.digest = _digest(file.text)
        return self._files[name]

    def _candidates(self, wanted: str, folders: Iterable[str]) -> Iterator[str]:
        """Every file that `wanted` names from one of `folders`, not only the first."""
        for folder in folders:
            path = posixpath.join(folder, wanted.replace("\\", "/"))
            if is_outside(name := posixpath.normpath(path)):
                continue
            if not os.path.isfile(self._root / name):
                self.digests[name] = None
                continue
            # "a/../b.h" opens only if there is a folder a.
            passed = (posixpath.normpath(path[: step.start()]) for step in re.finditer(r"/\.\./", path))
            self._folders.update(step for step in passed if not is_outside(step))
            yield name

    def _made_portable(self, match: re.Match[str], folders: list[str]) -> str:
        """A directive with forward slashes, or an #error if it would find a file that no sdist can hold."""
        wanted = (match["quoted"] or match["angled"]).replace("\\", "/")
        if ".." in wanted or os.path.isabs(wanted):
            searched = [""] if os.path.isabs(wanted) else folders if match["quoted"] else self.include
            names = (posixpath.normpath(posixpath.join(folder, wanted)) for folder in searched)
            if is_outside(next((name for name in names if os.path.isfile(self._root / name)), "")):
                return f'#error "{wanted}" {_OUTSIDE}'
        return match[0].replace("\\", "/")

    def _named_by_macros(self, reached: set[str], macros: str) -> set[str]:
        """A macro may name any file under the searched folders, or one that a directive has a path to."""
        includers = [name for name in reached if self._files[name].computes_a_name]
        lines = [f"#define {macros}", *(line for name in reached for line in self._files[name].macro_lines)]
        if not includers and not any("__has_include" in line and "define" in line for line in lines):
            return set()
        # A macro is expanded in any file, and a quoted name then starts at that file's folder.
        starts = sorted({*map(posixpath.dirname, reached), *self.include})
        words = {
            quoted or bare
            for line in lines
            if not _PLAIN_INCLUDE.match(line)
            for quoted, bare in _POSSIBLE_PATH.findall(line)
        }
        paths = [word for word in words if re.search(r"\.[A-Za-z]|\.\.|/", word)]
        folders = {*map(posixpath.dirname, includers), *(self.include if includers else ())}
        parts = {
            posixpath.normpath(posixpath.join(f, path)) for f in folders for path in paths if ".." in path
        }
        folders |= {part for part in parts if part != "." and not is_outside(part)}
        named = {name for path in paths for name in self._candidates(path, starts)}
        return {
            *(name for folder in folders for name in self._text_files(folder)),
            *(name for name in named if name in self._files or _is_text(self._root / name)),
        }

    def _text_files(self, folder: str) -> Iterator[str]:
        for name in files_under(self._root, self._root / folder):
            could_be_a_header = not name.endswith((".toml", ".md", ".py", ".ptx"))
            if could_be_a_header and (name in self._files or _is_text(self._root / name)):
                yield name


def is_outside(name: str) -> bool:
    """Whether a normalised path leaves the folder that it starts from."""
    return os.path.isabs(name) or f"{name}/".startswith("../")


def stray_error(name: str) -> BuildError:
    """For a header that the compiler read, and that its module does not reach."""
    return BuildError(f'The header "{name}" {_OUTSIDE if is_outside(name) else _UNTRACKED}')


def files_under(root: Path, folder: Path) -> Iterator[str]:
    """The files below `folder` that are not hidden, in order, named from `root`."""
    for parent, children, names in os.walk(folder):
        children[:] = sorted(child for child in children if child[0] != ".")
        for name in sorted(names):
            if name[0] != "." and Path(parent, name).is_file():
                yield Path(os.path.relpath(Path(parent, name), root)).as_posix()


def _imported_files(text: str) -> Iterator[str]:
    for quoted, dotted in _SLANG_IMPORT.findall(text):
        stem = quoted.removesuffix(".slang") or "".join(dotted.split()).replace(".", "/")
        yield from dict.fromkeys([f"{stem}.slang", f"{stem.replace('_', '-')}.slang"])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _follows_only_comments(match: re.Match[str]) -> bool:
    """False for prose such as `// we #include it below`, which would copy whole folders for nothing."""
    start = match.string.rfind("\n", 0, match.start()) + 1
    before = match.string[max(start, match.start() - 200) : match.start()].strip()
    return not before or before.endswith("*/") or not match["lead"].startswith(("#", "%:"))


def _is_text(path: Path) -> bool:
    try:
        if path.stat().st_size > _LARGEST_UNNAMED_HEADER:
            return False
        decode(path.read_bytes(), path.name)
    except (BuildError, OSError):
        return False
    return True
