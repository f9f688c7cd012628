"""All calls into setuptools."""

import configparser
import contextlib
import email
import importlib
import io
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ptxwheel import environment
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE
from ptxwheel_build.config.project import Project
from ptxwheel_build.errors import BuildError

FILE_LIST = "setuptools-sources.txt"
"""An sdist lists here the files that setuptools chose, since it may have found some through git."""


class PackageLocation(NamedTuple):
    distribution: str
    version: str
    package_folder: Path


def call(project: Project, hook: str, *arguments: str) -> Any:
    """Run one of setuptools' own hooks."""
    build_meta = _import("setuptools.build_meta")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # setuptools prints paths, in Windows' code page
    with _scratch_folders(project), _kernels_are_no_packages(project):
        return getattr(build_meta, hook)(*arguments, project.settings.for_setuptools or None)


def locate_package(project: Project) -> PackageLocation:
    """Ask setuptools where the package that carries the PTX is, in any layout."""
    with contextlib.chdir(project.root), _kernels_are_no_packages(project):
        if Path("setup.py").exists():
            distribution = _import("distutils.core").run_setup("setup.py", [], stop_after="config")
        else:
            distribution = _import("setuptools").Distribution({"script_name": "setup.py"})
            distribution.parse_config_files()
        distribution.set_defaults()
        build_py = distribution.get_command_obj("build_py")
        build_py.ensure_finalized()
        folder = project.root / build_py.get_package_dir(project.package)
    if project.needs_package and not folder.is_dir():
        raise missing_package(project)
    return PackageLocation(distribution.get_name(), distribution.get_version(), folder)


def missing_package(project: Project) -> BuildError:
    return BuildError(
        f"pyproject.toml: tool.ptxwheel.package: setuptools finds no package {project.package!r}. Create "
        f"src/{project.package.replace('.', '/')}/__init__.py, or correct the name or [tool.setuptools]."
    )


@contextlib.contextmanager
def _scratch_folders(project: Project) -> Iterator[None]:
    """Left to itself, setuptools works in the project and ships what earlier builds left there."""
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
        _restore_file_list(project.root, Path(folder))
        config = configparser.RawConfigParser()
        config.read(environment.DIST_EXTRA_CONFIG.read() or [], "utf-8")
        escaped = folder.replace("%", "%%")
        config.read_dict({"build": {"build_base": f"{escaped}/build"}, "egg_info": {"egg_base": escaped}})
        with open(f"{folder}/extra.cfg", "w", encoding="utf-8") as file:
            config.write(file)
        with environment.DIST_EXTRA_CONFIG.set_to(file.name):
            yield


def _restore_file_list(root: Path, egg_base: Path) -> None:
    if (root / "PKG-INFO").is_file() and (root / FILE_LIST).is_file():
        name = email.message_from_bytes((root / "PKG-INFO").read_bytes())["Name"]
        egg_info = egg_base / f"{re.sub(r'[^A-Za-z0-9.]+', '_', name)}.egg-info"
        egg_info.mkdir()
        shutil.copyfile(root / FILE_LIST, egg_info / "SOURCES.txt")


@contextlib.contextmanager
def _kernels_are_no_packages(project: Project) -> Iterator[None]:
    """In a flat layout, setuptools takes kernels/ for a second package, and refuses to go on."""
    finder = _import("setuptools.discovery").FlatLayoutPackageFinder
    folders = [folder for kernel in project.source_sets for folder in (kernel.folder, *kernel.include)]
    names = {part for folder in folders for part in folder.relative_to(project.root).parts[:1]}
    names |= {path.name for path in project.root.glob("[!._]*/") if not any(path.rglob("*.py"))}
    names -= {name.partition(".")[0] for name in (project.package, *(e.name for e in project.extensions))}
    if not project.kernels:  # a package may hold an extension's sources
        names = {name for name in names if not (project.root / name / "__init__.py").exists()}
    usual = finder.DEFAULT_EXCLUDE
    finder.DEFAULT_EXCLUDE = (*usual, *names, *(f"{name}.*" for name in names))
    try:
        yield
    finally:
        finder.DEFAULT_EXCLUDE = usual


def _import(module: str) -> Any:
    """Import on first use, so that reading a kernel.toml does not need setuptools."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BuildError(f"setuptools is not installed. {INSTALL_ADVICE}") from None
