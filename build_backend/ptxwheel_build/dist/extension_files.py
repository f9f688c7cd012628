"""Builds a project's extensions, and places their libraries and bundles in a wheel or in the source tree."""

import os
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle.wheel_paths import SUFFIX, normalize_name
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import warn
from ptxwheel_build.dist.archives import publish
from ptxwheel_build.dist.bundles import Packer, Release, source_record
from ptxwheel_build.errors import BuildError
from ptxwheel_build.extensions.inputs import read_inputs
from ptxwheel_build.extensions.pipeline import build_extension

LOOSE_FOLDER = "build/ptxwheel"
"""An editable install has this on its path, for the extensions that are in no package."""


class ExtensionFiles(NamedTuple):
    bundles: dict[str, bytes]
    """By file name."""
    libraries: dict[str, bytes]
    """By path in a wheel."""
    platform: str
    """The last part of the wheel's tag."""


def build_extensions(project: Project, release: Release, in_place: Path | None = None) -> ExtensionFiles:
    """With `in_place`, the folder of the bundles, they also record their sources."""
    bundles, libraries, minors = {}, {}, []
    with Packer(project, release) as packer:
        for spec in project.extensions:
            inputs = read_inputs(spec)
            record = source_record(project, "pyproject.toml", spec.searched, in_place) if in_place else None
            if record:
                record["files"].update(inputs.digests)
            built = build_extension(project, spec, inputs, packer.cache)
            bundles[spec.name + SUFFIX] = packer.pack(spec.name, built.modules, None, record)
            libraries[spec.library_path] = built.library.data
            minors.append(built.library.glibc)
    if None in minors:
        warn("no manylinux tag suits this C++ compiler's libraries, so PyPI will refuse the wheel.")
        return ExtensionFiles(bundles, libraries, "linux_x86_64")
    return ExtensionFiles(
        bundles, libraries, f"manylinux_2_{max(filter(None, minors))}_x86_64" if minors else "any"
    )


def write_libraries(project: Project, libraries: dict[str, bytes], package_folder: Path) -> None:
    """In place, beside the Python files of their packages."""
    for spec in project.extensions:
        package, _, name = spec.name.rpartition(".")
        steps = os.path.relpath(f"/{package.replace('.', '/')}", f"/{project.package.replace('.', '/')}")
        folder = Path(os.path.normpath(package_folder / steps)) if package else project.root / LOOSE_FOLDER
        for stale in folder.glob(f"{name}.*.so"):
            raise BuildError(f"Python would import {stale} in place of {spec.name}. Delete it.")
        publish(folder / f"{name}.so", libraries[spec.library_path])


def editable_paths(project: Project, distribution: str) -> dict[str, bytes]:
    """What an editable wheel needs, so that Python finds the extensions that are in no package."""
    if all("." in spec.name for spec in project.extensions):
        return {}
    return {f"{normalize_name(distribution)}.ptxwheel.pth": os.fsencode(project.root / LOOSE_FOLDER) + b"\n"}
