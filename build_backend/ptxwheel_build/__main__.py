"""`python -m ptxwheel_build`: refresh an editable install's PTX, or build it for another backend to pack."""

import argparse
from pathlib import Path

from ptxwheel_build.config.project import Project, read_project
from ptxwheel_build.dist.bundles import Release
from ptxwheel_build.dist.into_folder import (
    build_for_packing,
    build_in_place,
    find_package,
    stated_release,
    version_built_before,
)
from ptxwheel_build.dist.setuptools_bridge import locate_package
from ptxwheel_build.errors import BuildError, exit_on_error


@exit_on_error()
def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m ptxwheel_build", description="Build a project's PTX in place, or for another backend."
    )
    parser.add_argument("project", nargs="?", default=".", help="the folder of pyproject.toml (default: .)")
    parser.add_argument("--archs", help='targets in place of arch_matrix.toml\'s, such as "8.0;9.0a"')
    parser.add_argument("--jobs", help="how many compiles run at once (default: one for each core)")
    parser.add_argument(
        "--output", type=Path, help="write here the files that belong at the top of the wheel"
    )
    parser.add_argument("--release", help="the wheel's version, where pyproject.toml does not state it")
    arguments = parser.parse_args(words)
    settings = {name: value for name in ("archs", "jobs") if (value := getattr(arguments, name)) is not None}
    project = read_project(arguments.project, settings)
    if arguments.output:
        build_for_packing(project, stated_release(project, arguments.release), arguments.output.absolute())
    else:
        build_in_place(project, *_locate(project, arguments.release))


def _locate(project: Project, version: str | None) -> tuple[Release, Path]:
    if project.is_built_by_setuptools:
        location = locate_package(project)
        return Release(location.distribution, version or location.version), location.package_folder
    folder = find_package(project)
    if folder is None:
        raise BuildError(
            f"There is no package {project.package!r} at the top of the project, in src/ or in python/. "
            "Repeat the `pip install -e`, so that the project's own backend finds it."
        )
    return stated_release(project, version or project.version or version_built_before(folder)), folder


if __name__ == "__main__":
    main()
