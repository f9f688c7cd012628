"""Builds bundles into the source tree, where an editable install finds them."""

from pathlib import Path

from ptxwheel.bundle.placement import FOLDER
from ptxwheel_build.config.project import Project
from ptxwheel_build.dist.bundles import Release, build_bundles
from ptxwheel_build.dist.interfaces import check_interfaces, files_of_package
from ptxwheel_build.dist.placement import write_in_place
from ptxwheel_build.dist.report import print_report


def build_in_place(project: Project, release: Release, package_folder: Path) -> Path:
    """Returns the folder of the bundles. A failed build leaves it as it was."""
    check_interfaces(project, files_of_package(project.package, package_folder))
    folder = package_folder / FOLDER
    bundles = build_bundles(project, release, in_place=folder)
    write_in_place(folder, bundles)
    print_report(bundles, f"built in {folder}")
    return folder
