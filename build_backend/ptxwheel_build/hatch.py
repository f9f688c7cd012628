"""A build hook for hatchling, which a project turns on with `[tool.hatch.build.hooks.ptxwheel]`."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.plugin import hookimpl

from ptxwheel.bundle.wheel_paths import FOLDER
from ptxwheel_build.config.project import Project, read_project
from ptxwheel_build.dist.archives import publish
from ptxwheel_build.dist.bundle_files import registration, was_built_in_place, wheel_files
from ptxwheel_build.dist.bundles import Release, build_bundles, print_report
from ptxwheel_build.dist.extension_files import build_extensions, editable_paths
from ptxwheel_build.dist.into_folder import build_in_place
from ptxwheel_build.dist.sdist import needed_files
from ptxwheel_build.dist.uv_cache import require_cache_keys
from ptxwheel_build.dist.wheel import check_size, warn_unless_runtime_is_required
from ptxwheel_build.errors import BuildError, exit_on_error
from ptxwheel_build.extensions.inputs import build_requirements


class KernelHook(BuildHookInterface):  # type: ignore[misc]
    PLUGIN_NAME = "ptxwheel"

    @exit_on_error()
    def dependencies(self) -> list[str]:
        if self.target_name != "wheel":
            return []
        return build_requirements(read_project(self.root))

    @exit_on_error()
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._project = project = read_project(self.root)
        self._scratch = tempfile.TemporaryDirectory(prefix="ptxwheel-")
        files = self._chosen_files()
        if self.target_name == "sdist":
            missing = (name for name in needed_files(project) if name not in files)
            build_data["force_include"].update({str(project.root / name): name for name in missing})
        if self.target_name != "wheel":
            return
        release = Release(self.metadata.core.raw_name, self.metadata.version)
        warn_unless_runtime_is_required(release.distribution, self.metadata.core.dependencies)
        package_folder = (
            _package_folder(project, files) if project.needs_package else project.root / project.package
        )
        if version == "editable":
            folder = build_in_place(project, release, package_folder)
            added = registration(release.distribution, project.package, str(folder))
            added |= editable_paths(project, release.distribution)
        else:
            require_cache_keys(project, self.directory)
            extensions = build_extensions(project, release)
            bundles = build_bundles(project, release) | extensions.bundles
            print_report(bundles, "added to the wheel")
            added = wheel_files(project, release.distribution, bundles) | extensions.libraries
            if extensions.libraries:
                build_data.update(pure_python=False, tag=f"py3-none-{extensions.platform}")
        # Where it is not empty, hatchling reads the second list in place of the first.
        is_replaced = version == "editable" and build_data["force_include_editable"]
        build_data["force_include_editable" if is_replaced else "force_include"].update(self._on_disk(added))

    @exit_on_error()
    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
        if self.target_name == "wheel":
            try:
                check_size(self._project, os.path.getsize(artifact_path))
            except BuildError:
                os.unlink(artifact_path)
                raise

    def _chosen_files(self) -> dict[str, Path]:
        """What hatchling will pack, by path in the archive. It is told to skip what was built in place."""
        files = {}
        for file in self.build_config.builder.recurse_included_files():
            name, path = Path(file.distribution_path).as_posix(), Path(file.path)
            if path.parent.name == FOLDER and was_built_in_place(name, path.read_bytes()):
                self.build_config.build_reserved_paths.add(file.distribution_path)
            else:
                files[name] = path
        return files

    def _on_disk(self, files: Mapping[str, bytes]) -> dict[str, str]:
        for name, data in files.items():
            publish(Path(self._scratch.name, name), data)
        return {str(Path(self._scratch.name, name)): name for name in files}


def _package_folder(project: Project, files: Mapping[str, Path]) -> Path:
    prefix = project.package.replace(".", "/") + "/"
    inside = sorted(
        (name.count("/", len(prefix)), path) for name, path in files.items() if name.startswith(prefix)
    )
    if not inside:
        raise BuildError(
            f"pyproject.toml: tool.ptxwheel.package: hatchling packs no package {project.package!r}. Correct "
            "the name, or `packages` in [tool.hatch.build.targets.wheel]."
        )
    depth, path = inside[0]
    return path.parents[depth]


@hookimpl  # type: ignore[untyped-decorator]
def hatch_register_build_hook() -> type[KernelHook]:
    return KernelHook
