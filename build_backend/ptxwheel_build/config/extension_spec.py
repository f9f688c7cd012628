"""Reads each `[[tool.ptxwheel.extension]]`: a shared library of host code, with its kernels as PTX."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ptxwheel_build.config.kernel_spec import KernelSpec, ModuleSpec, with_settings
from ptxwheel_build.config.options import Options
from ptxwheel_build.config.tables import Table

CUDA_SUFFIX, C_SUFFIX = ".cu", ".c"
_SUFFIXES = (CUDA_SUFFIX, ".cpp", ".cc", ".cxx", C_SUFFIX)
_KEYS = ("name", "sources", "include", "defines", "options", "headers", "source-lines")
# What setuptools and torch call them.
_FORMER_KEYS = {
    "source": "Write `sources`",
    "include-dirs": "Write `include`",
    "define-macros": "Write `defines`",
    "extra-compile-args": "Write nvcc's under `options`, and the C++ compiler's there as \"-Xcompiler=-O3\"",
    "libraries": "Remove it: CUDA's libraries and torch's are found at run time, and no other can be linked",
}


@dataclass(frozen=True)
class ExtensionSpec:
    name: str
    """What Python imports."""
    root: Path
    sources: tuple[Path, ...]
    include: tuple[Path, ...]
    defines: Mapping[str, str]
    options: Options
    headers: tuple[str, ...]
    searched: tuple[Path, ...] = ()
    """The folders in which a pattern of `sources` found files."""
    source_lines: bool = True

    @property
    def library_path(self) -> str:
        """In a wheel. Every CPython imports a file with this suffix."""
        return self.name.replace(".", "/") + ".so"

    def as_kernel(self) -> KernelSpec:
        """For the code that follows a kernel's includes."""
        first, *others = self.sources
        module = ModuleSpec(self.name, first, self.defines, options=self.options, linked=tuple(others))
        return KernelSpec(self.name, first.parent, (module,), "pyproject.toml", self.include)


def read_extensions(root: Path, ours: Table) -> tuple[ExtensionSpec, ...]:
    extensions: dict[str, ExtensionSpec] = {}
    for table in ours.tables("extension"):
        extension = _read(root, table)
        if extensions.setdefault(extension.name, extension) is not extension:
            raise table.error("name", f"two extensions are named {extension.name!r}. Rename one.")
    return tuple(extensions.values())


def _read(root: Path, table: Table) -> ExtensionSpec:
    for key in table.values:
        if remedy := _FORMER_KEYS.get(key.replace("_", "-")):
            raise table.error(key, f"unknown key. {remedy}.")
    table.allow_only(*_KEYS)
    name = table.string("name")
    if name is None or not (name.isascii() and all(part.isidentifier() for part in name.split("."))):
        problem = "missing" if name is None else f"{name!r} cannot be imported"
        raise table.error("name", f'{problem}. Name the module that Python imports, as in name = "mypkg._C".')
    for option in table.strings("options"):
        if re.search(r"(^|\s)(--?(rdc|relocatable-device-code)[= ]true|-dc|-dlto)\b", option):
            raise table.error(
                "options",
                f"{option} cannot be used, since each .cu file of an extension is a module of its own. "
                "Put the __device__ functions that files share in a header.",
            )
    settings = with_settings(ModuleSpec(name, root, compiler="nvcc"), table)
    found = {pattern: _files(root, table, pattern) for pattern in table.strings("sources")}
    sources = tuple(dict.fromkeys(path for paths in found.values() for path in paths))
    if not any(path.suffix == CUDA_SUFFIX for path in sources):
        problem = "there is no .cu file among them" if sources else "missing"
        raise table.error("sources", f'{problem}. List them as in sources = ["csrc/*.cpp", "csrc/*.cu"].')
    searched = {path.parent for pattern, paths in found.items() if glob.has_magic(pattern) for path in paths}
    return ExtensionSpec(
        name=name,
        root=root,
        sources=sources,
        include=tuple(_include_folders(root, table)),
        defines=settings.defines,
        options=settings.options,
        headers=settings.headers,
        searched=tuple(sorted(searched)),
        source_lines=settings.source_lines,
    )


def _files(root: Path, table: Table, pattern: str) -> list[Path]:
    """A pattern passes over what is not compiled, such as headers."""
    whole = _inside(root, table, "sources", pattern).relative_to(root)
    names = [str(whole)] if (root / whole).is_file() else glob.glob(str(whole), root_dir=root, recursive=True)
    files = sorted(root / name for name in names if (root / name).is_file())
    if compiled := [path for path in files if path.suffix in _SUFFIXES]:
        return compiled
    if files:
        raise table.error(
            "sources",
            f"{pattern!r} is no {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]} file. "
            "A header needs no mention, and its folder goes under `include`.",
        )
    if (root / whole).is_dir():
        raise table.error("sources", f'{pattern!r} is a folder. Write "{whole.as_posix()}/*" for its files.')
    raise table.error("sources", f"no file matches {pattern!r}. Paths start at the folder of pyproject.toml.")


def _include_folders(root: Path, table: Table) -> Iterator[Path]:
    for name in table.strings("include"):
        if not (folder := _inside(root, table, "include", name)).is_dir():
            raise table.error(
                "include",
                f"there is no folder {name!r}. Paths start at the folder of pyproject.toml, and a submodule "
                "needs `git submodule update --init`.",
            )
        yield folder


def _inside(root: Path, table: Table, key: str, name: str) -> Path:
    path = Path(os.path.normpath(root / name.strip().replace("\\", "/")))
    if not path.is_relative_to(root):
        raise table.error(
            key,
            f"{name!r} is outside the project, so an sdist could not hold it. Copy it, or link to it, from "
            "inside. CUDA's and torch's headers need no mention.",
        )
    return path
