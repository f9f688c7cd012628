"""The hooks of PEP 517 and PEP 660. Each checks the whole configuration, and only two compile."""

import tempfile
from pathlib import Path

from ptxwheel.bundle.placement import FOLDER
from ptxwheel_build.compile.toolchain import NVCC_REQUIREMENTS
from ptxwheel_build.config.project import Project, read_project
from ptxwheel_build.config.settings import ConfigSettings
from ptxwheel_build.console import warn
from ptxwheel_build.dist import setuptools_bridge
from ptxwheel_build.dist.archives import Member, publish
from ptxwheel_build.dist.bundles import Release, build_bundles
from ptxwheel_build.dist.in_place import build_in_place
from ptxwheel_build.dist.report import format_size, print_report
from ptxwheel_build.dist.sdist import complete_sdist
from ptxwheel_build.dist.wheel import Wheel
from ptxwheel_build.errors import BuildError, exit_on_error


@exit_on_error()
def get_requires_for_build_wheel(config_settings: ConfigSettings | None = None) -> list[str]:
    project = read_project(".", config_settings)
    for_nvcc = NVCC_REQUIREMENTS if project.uses_nvcc else []
    return [*setuptools_bridge.call(project, "get_requires_for_build_wheel"), *for_nvcc]


@exit_on_error()
def get_requires_for_build_sdist(config_settings: ConfigSettings | None = None) -> list[str]:
    return list(setuptools_bridge.call(read_project(".", config_settings), "get_requires_for_build_sdist"))


@exit_on_error()
def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings | None = None
) -> str:
    project = read_project(".", config_settings)
    return str(setuptools_bridge.call(project, "prepare_metadata_for_build_wheel", metadata_directory))


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


@exit_on_error()
def build_wheel(
    wheel_directory: str, config_settings: ConfigSettings | None = None, metadata_directory: str | None = None
) -> str:
    project = read_project(".", config_settings)
    wheel = _python_part(project, "build_wheel")
    package = project.package.replace(".", "/")
    folder = f"{package}/{FOLDER}"
    # Package data may have swept up the bundles of an editable install.
    wheel.members = {name: item for name, item in wheel.members.items() if not name.startswith(f"{folder}/")}
    if not any(name.startswith(f"{package}/") for name in wheel.members):
        raise setuptools_bridge.missing_package(project)
    bundles = build_bundles(project, Release(wheel.distribution, wheel.version))
    wheel.members.update({f"{folder}/{name}": Member(data) for name, data in bundles.items()})
    wheel.register(project.package, folder)
    data = wheel.to_bytes()
    print_report(bundles, f"{wheel.filename} takes {format_size(len(data))}")
    if project.max_size is not None and len(data) > project.max_size:
        raise BuildError(
            f"The wheel takes {len(data):,} bytes, past the max-size of {project.max_size:,}. Ship fewer "
            "targets, turn variants into constants, or raise max-size in [tool.ptxwheel] of pyproject.toml."
        )
    publish(Path(wheel_directory, wheel.filename), data)
    return wheel.filename


@exit_on_error()
def build_editable(
    wheel_directory: str, config_settings: ConfigSettings | None = None, metadata_directory: str | None = None
) -> str:
    project = read_project(".", config_settings)
    wheel = _python_part(project, "build_editable")
    wheel.register(project.package, str(build_in_place(project)))
    publish(Path(wheel_directory, wheel.filename), wheel.to_bytes())
    return wheel.filename


@exit_on_error()
def build_sdist(sdist_directory: str, config_settings: ConfigSettings | None = None) -> str:
    project = read_project(".", config_settings)
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
        filename: str = setuptools_bridge.call(project, "build_sdist", folder)
        publish(Path(sdist_directory, filename), complete_sdist(project, Path(folder, filename)))
    return filename


def _python_part(project: Project, hook: str) -> Wheel:
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
        wheel = Wheel(Path(folder, setuptools_bridge.call(project, hook, folder)))
    if not wheel.has_runtime():
        warn(
            f"{wheel.distribution} does not depend on ptxwheel, which loads its kernels. "
            'Add "ptxwheel" to `dependencies` in pyproject.toml.'
        )
    return wheel
