"""Builds bundles into a folder: the source tree of an editable install, or one for another backend."""

from pathlib import Path

from ptxwheel.bundle import read_bundle
from ptxwheel.bundle.wheel_paths import FOLDER, SUFFIX
from ptxwheel_build.config.project import Project
from ptxwheel_build.dist.archives import publish
from ptxwheel_build.dist.bundle_files import write_for_packing, write_in_place
from ptxwheel_build.dist.bundles import Release, build_bundles, print_report
from ptxwheel_build.dist.extension_files import LOOSE_FOLDER, build_extensions, write_libraries
from ptxwheel_build.errors import BuildError


def build_in_place(project: Project, release: Release, package_folder: Path) -> Path:
    """Returns the folder of the bundles. A failed build leaves it as it was."""
    folder = (package_folder if project.needs_package else project.root / LOOSE_FOLDER) / FOLDER
    bundles = build_bundles(project, release, in_place=folder)
    extensions = build_extensions(project, release, in_place=folder)
    write_libraries(project, extensions.libraries, package_folder)
    bundles |= extensions.bundles
    write_in_place(folder, bundles)
    print_report(bundles, f"built in {folder}")
    return folder


def build_for_packing(project: Project, release: Release, output: Path) -> None:
    """Write under `output` the files that belong at the top of the wheel."""
    extensions = build_extensions(project, release)
    bundles = build_bundles(project, release) | extensions.bundles
    write_for_packing(output, project, release.distribution, bundles)
    for name, data in extensions.libraries.items():
        publish(output / name, data)
    tag = f", for a wheel with the tag py3-none-{extensions.platform}" if extensions.libraries else ""
    print_report(bundles, f"built in {output}{tag}")


def find_package(project: Project) -> Path | None:
    """The package's folder, if it is in one of the places where backends look by default."""
    folders = (project.root / parent / project.package.replace(".", "/") for parent in ("src", "python", "."))
    return next((folder for folder in folders if folder.is_dir() or not project.needs_package), None)


def stated_release(project: Project, version: str | None) -> Release:
    """From `[project]` in pyproject.toml. `version` stands in for one that only the backend can work out."""
    if project.name is None:
        raise BuildError("pyproject.toml: project.name: missing. The loader finds kernels by that name.")
    version = version or project.version
    if version is None:
        raise BuildError("pyproject.toml states no project.version. Give the wheel's version with --release.")
    return Release(project.name, version)


def version_built_before(package_folder: Path) -> str | None:
    """The version in the bundles of an editable install."""
    return next((read_bundle(path).release for path in (package_folder / FOLDER).glob(f"*{SUFFIX}")), None)
