"""Everything that is asked of setuptools."""

import configparser
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ptxwheel_build.errors import BuildError
from ptxwheel_build.project import Project
from ptxwheel_build.toolchain import INSTALL_ADVICE

_EXTRA_CONFIG = "DIST_EXTRA_CONFIG"


class Layout(NamedTuple):
    distribution: str
    version: str
    package_folder: Path


def call(project: Project, hook: str, *arguments: str) -> Any:
    """Run one of setuptools' own hooks."""
    try:
        from setuptools import build_meta
    except ImportError:
        raise BuildError(f"setuptools is not installed. {INSTALL_ADVICE}") from None
    with _scratch_folders():
        return getattr(build_meta, hook)(*arguments, project.settings.for_setuptools or None)


def read_layout(project: Project) -> Layout:
    """Where setuptools finds the package that carries the PTX, however it was told."""
    import setuptools

    with contextlib.chdir(project.root):
        if Path("setup.py").exists():
            from distutils.core import run_setup  # type: ignore[import-not-found,unused-ignore]

            distribution: Any = run_setup("setup.py", [], stop_after="config")
        else:
            distribution = setuptools.Distribution({"script_name": "setup.py"})
            distribution.parse_config_files()
        distribution.set_defaults()
        build_py = distribution.get_command_obj("build_py")
        build_py.ensure_finalized()
        folder = project.root / build_py.get_package_dir(project.package)
    if not folder.is_dir():
        raise missing_package(project)
    return Layout(distribution.get_name(), distribution.get_version(), folder)


def missing_package(project: Project) -> BuildError:
    return BuildError(
        f"pyproject.toml: tool.ptxwheel.package: setuptools finds no package {project.package!r}. Create "
        f"src/{project.package.replace('.', '/')}/__init__.py, or correct the name or [tool.setuptools]."
    )


@contextlib.contextmanager
def _scratch_folders() -> Iterator[None]:
    """Left to itself, setuptools works in the project and ships what earlier builds left there."""
    previous = os.environ.get(_EXTRA_CONFIG)
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
        config = configparser.RawConfigParser()
        config.read(previous or [], "utf-8")
        escaped = folder.replace("%", "%%")
        config.read_dict({"build": {"build_base": f"{escaped}/build"}, "egg_info": {"egg_base": escaped}})
        with open(f"{folder}/extra.cfg", "w", encoding="utf-8") as file:
            config.write(file)
        os.environ[_EXTRA_CONFIG] = file.name
        try:
            yield
        finally:
            del os.environ[_EXTRA_CONFIG]
            if previous is not None:
                os.environ[_EXTRA_CONFIG] = previous
