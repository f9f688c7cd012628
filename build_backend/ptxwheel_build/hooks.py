"""The hooks of PEP 517 and PEP 660. All check the configuration. Only wheel and editable builds compile."""

import tempfile
from pathlib import Path

from ptxwheel_build.config.project import Project, read_project
from ptxwheel_build.config.settings import ConfigSettings
from ptxwheel_build.dist import setuptools_bridge
from ptxwheel_build.dist.archives import publish
from ptxwheel_build.dist.bundle_files import registration, was_built_in_place, wheel_files
from ptxwheel_build.dist.bundles import Release, build_bundles, format_size, print_report
from ptxwheel_build.dist.extension_files import build_extensions, editable_paths
from ptxwheel_build.dist.into_folder import build_in_place
from ptxwheel_build.dist.sdist import complete_sdist
from ptxwheel_build.dist.uv_cache import require_cache_keys
from ptxwheel_build.dist.wheel import Wheel, check_size, warn_unless_runtime_is_required
from ptxwheel_build.errors import BuildError, exit_on_error
from ptxwheel_build.extensions.inputs import build_requirements


@exit_on_error()
def get_requires_for_build_wheel(config_settings: ConfigSettings | None = None) -> list[str]:
    project = read_project(".", config_settings)
    return [*setuptools_bridge.call(project, "get_requires_for_build_wheel"), *build_requirements(project)]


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
    require_cache_keys(project, wheel_directory)
    wheel = _python_part(project, "build_wheel")
    # Package data may have swept up the bundles of an editable install.
    wheel.members = {
        name: item for name, item in wheel.members.items() if not was_built_in_place(name, item.data)
    }
    inside = project.package.replace(".", "/") + "/"
    if project.needs_package and not any(name.startswith(inside) for name in wheel.members):
        raise setuptools_bridge.missing_package(project)
    release = Release(wheel.distribution, wheel.version)
    extensions = build_extensions(project, release)
    bundles = build_bundles(project, release) | extensions.bundles
    wheel.add(wheel_files(project, wheel.distribution, bundles) | extensions.libraries)
    wheel.restrict_to(extensions.platform)
    data = wheel.to_bytes()
    print_report(bundles, f"{wheel.filename} takes {format_size(len(data))}")
    check_size(project, len(data))
    publish(Path(wheel_directory, wheel.filename), data)
    return wheel.filename


@exit_on_error()
def build_editable(
    wheel_directory: str, config_settings: ConfigSettings | None = None, metadata_directory: str | None = None
) -> str:
    project = read_project(".", config_settings)
    try:
        wheel = _python_part(project, "build_editable")
    except UnicodeEncodeError:
        raise BuildError(
            f"This Python reads an editable install's path in the system's code page, which cannot spell "
            f"{project.root}. Move the project, install it without -e, or use Python 3.12.4 or later."
        ) from None
    location = setuptools_bridge.locate_package(project)
    folder = build_in_place(
        project, Release(location.distribution, location.version), location.package_folder
    )
    wheel.add(registration(wheel.distribution, project.package, str(folder)))
    wheel.add(editable_paths(project, wheel.distribution))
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
    warn_unless_runtime_is_required(wheel.distribution, wheel.requirements)
    return wheel
