"""Adds to setuptools' sdist all that the kernels need, and writes it again reproducibly."""

import gzip
import io
import re
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from ptxwheel_build.compile.sources import SourceTree, files_under
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.dist.archives import Member, timestamp, with_lf
from ptxwheel_build.dist.bundle_files import was_built_in_place
from ptxwheel_build.dist.setuptools_bridge import FILE_LIST

# An egg-info lists paths of the building machine.
_LEFT_BY_TOOLS = r"(^|/)(__pycache__|[^/]*\.egg-info)/"
_WRITTEN_BY_SETUPTOOLS = {"PKG-INFO", "setup.cfg"}


def complete_sdist(project: Project, path: Path) -> bytes:
    members = {}
    with tarfile.open(path) as archive:
        for info in archive:
            if not info.isdir() and (file := archive.extractfile(info)):
                members[info.name.partition("/")[2]] = Member(file.read(), bool(info.mode & stat.S_IXUSR))
    members = {
        name: member
        for name, member in members.items()
        if not (re.search(_LEFT_BY_TOOLS, name) or was_built_in_place(name, member.data))
        and not any(f"/{name}".endswith(f"/{each.library_path}") for each in project.extensions)
    }
    members |= {name: with_lf(members[name]) for name in _WRITTEN_BY_SETUPTOOLS & members.keys()}
    chosen = sorted(members.keys() - {*_WRITTEN_BY_SETUPTOOLS, FILE_LIST})
    members[FILE_LIST] = Member("".join(f"{name}\n" for name in chosen).encode())
    for name in needed_files(project):
        members.setdefault(name, Member((project.root / name).read_bytes()))

    output = io.BytesIO()
    with gzip.GzipFile("", "wb", 9, output, 0) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for name, member in sorted(members.items()):
            info = tarfile.TarInfo(f"{path.name.removesuffix('.tar.gz')}/{name}")
            info.size, info.mode, info.mtime = len(member.data), member.mode, timestamp()
            archive.addfile(info, io.BytesIO(member.data))
    return output.getvalue()


def needed_files(project: Project) -> Iterator[str]:
    """The files that a build for any target could need, not only for the targets of this matrix."""
    yield from (
        name
        for name in [MATRIX_FILE, *(k.spec_file for k in project.kernels)]
        if (project.root / name).is_file()
    )
    for kernel in project.source_sets:
        tree = SourceTree(project.root, kernel)
        for module in kernel.modules:
            tree.add(module)
        used = [name for name, digest in tree.digests.items() if digest]
        yield from used
        for folder in kernel.include:
            # An include folder must exist, used or not. A library's licence goes with its headers.
            files = list(files_under(project.root, folder))
            yield from files[:1] if set(used).isdisjoint(files) else ()
            yield from (
                name for name in files if re.search(r"(?i)(^|/)(licen[cs]e|copying|notice)[^/]*$", name)
            )
    for name in project.backend_path:
        if (project.root / name).resolve() != project.root.resolve():
            yield from (
                file for file in files_under(project.root, project.root / name) if file.endswith(".py")
            )
