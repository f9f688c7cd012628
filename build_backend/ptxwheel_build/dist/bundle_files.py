"""Adds and removes ptxwheel's files in a wheel or a package's folder, among those of the author."""

import json
from collections.abc import Mapping
from pathlib import Path

from ptxwheel.bundle import Bundle
from ptxwheel.bundle.wheel_paths import FOLDER, REGISTRATION_SUFFIX, SUFFIX, normalize_name
from ptxwheel.errors import BundleError
from ptxwheel_build.config.project import Project
from ptxwheel_build.dist.archives import publish

_IGNORE_FILE = ".gitignore"
_IGNORED = b"# Written by ptxwheel_build.\n/*.ptxb\n/.gitignore\n"
_IGNORED_BY_FIRST_RELEASE = b"*\n"


def bundle_folder(project: Project) -> str:
    """Its path in a wheel."""
    return f"{project.package.replace('.', '/')}/{FOLDER}"


def registration(distribution: str, package: str, folder: str) -> dict[str, bytes]:
    """The file by which `load_kernel` finds `folder`, which is absolute or relative to that file."""
    record = json.dumps({"package": package, "bundles": folder})
    return {normalize_name(distribution) + REGISTRATION_SUFFIX: f"{record}\n".encode()}


def wheel_files(project: Project, distribution: str, bundles: Mapping[str, bytes]) -> dict[str, bytes]:
    """All that ptxwheel adds to a wheel, by path."""
    folder = bundle_folder(project)
    placed = {f"{folder}/{name}": data for name, data in bundles.items()}
    return placed | registration(distribution, project.package, folder)


def was_built_in_place(path: str, data: bytes) -> bool:
    """Whether a file is one that a build in place left in the package, which no archive should hold."""
    parent, _, name = path.rpartition("/")
    if not f"/{parent}".endswith(f"/{FOLDER}"):
        return False
    if name == _IGNORE_FILE:
        return data in (_IGNORED, _IGNORED_BY_FIRST_RELEASE)
    bundle = _as_bundle(name, data)
    return bundle is not None and bundle.sources is not None


def write_in_place(folder: Path, bundles: Mapping[str, bytes]) -> None:
    ignore = folder / _IGNORE_FILE
    if not ignore.exists():
        publish(ignore, _IGNORED)
    for name, data in bundles.items():
        publish(folder / name, data)
    for path in folder.glob(f"*{SUFFIX}"):
        if path.name not in bundles and was_built_in_place(path.as_posix(), path.read_bytes()):
            path.unlink()


def write_for_packing(
    output: Path, project: Project, distribution: str, bundles: Mapping[str, bytes]
) -> None:
    """Also removes this distribution's bundles of kernels that it no longer has."""
    for name, data in wheel_files(project, distribution, bundles).items():
        publish(output / name, data)
    for path in (output / bundle_folder(project)).glob(f"*{SUFFIX}"):
        old = None if path.name in bundles else _as_bundle(path.name, path.read_bytes())
        if old and normalize_name(old.distribution) == normalize_name(distribution):
            path.unlink()


def _as_bundle(name: str, data: bytes) -> Bundle | None:
    try:
        return Bundle(data, name) if name.endswith(SUFFIX) else None
    except BundleError:
        return None
