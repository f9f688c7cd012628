"""Builds bundles into the source tree, where an editable install finds them."""

from pathlib import Path

from ptxwheel.bundle.placement import FOLDER, SUFFIX
from ptxwheel_build.config.project import Project
from ptxwheel_build.dist.archives import publish
from ptxwheel_build.dist.bundles import Release, build_bundles
from ptxwheel_build.dist.report import print_report
from ptxwheel_build.dist.setuptools_bridge import locate_package


def build_in_place(project: Project) -> Path:
    """Returns the folder of the bundles. A failed build leaves it as it was."""
    layout = locate_package(project)
    folder = layout.package_folder / FOLDER
    bundles = build_bundles(project, Release(layout.distribution, layout.version), in_place=folder)
    publish(folder / ".gitignore", b"*\n")
    for name, data in bundles.items():
        publish(folder / name, data)
    for path in folder.glob(f"*{SUFFIX}"):
        if path.name not in bundles:
            path.unlink()
    print_report(bundles, f"built in {folder}")
    return folder
