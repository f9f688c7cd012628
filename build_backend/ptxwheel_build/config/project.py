"""A project's configuration, read and checked before anything is compiled."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ptxwheel.bundle.staleness import module_files
from ptxwheel.errors import TargetError
from ptxwheel.sizes import parse_size
from ptxwheel.targets import VULKAN, Target, parse_targets
from ptxwheel_build.config.extension_spec import ExtensionSpec, read_extensions
from ptxwheel_build.config.kernel_spec import SPEC_FILE, KernelSpec, read_kernel
from ptxwheel_build.config.near_misses import lookalikes, refuse_misnamed
from ptxwheel_build.config.settings import BuildSettings, ConfigSettings, read_settings
from ptxwheel_build.config.tables import Table, parse_toml, read_toml
from ptxwheel_build.config.text import read_bytes
from ptxwheel_build.errors import BuildError

MATRIX_FILE = "arch_matrix.toml"
DEFAULT_TARGETS = parse_targets("5.0 6.0 6.1 7.0 7.5 8.0 8.6 8.9 9.0 9.0a 10.0 12.0")
_OTHER_BACKENDS = r"hatchling|scikit_build_core|flit_core|poetry|pdm|mesonpy|maturin|uv_build"


@dataclass(frozen=True)
class Project:
    root: Path
    package: str
    """The import package that carries the bundles."""
    targets: tuple[Target, ...]
    kernels: tuple[KernelSpec, ...]
    extensions: tuple[ExtensionSpec, ...]
    max_size: int | None
    spill_report: bool
    """Whether every module is fully assembled, or only checked to be valid."""
    backend_path: tuple[str, ...]
    settings: BuildSettings
    name: str | None
    version: str | None
    """As `[project]` states them, if it does."""
    is_built_by_setuptools: bool
    """True with our own backend, too."""

    @property
    def source_sets(self) -> tuple[KernelSpec, ...]:
        """The kernels, and each extension in the form of one."""
        return *self.kernels, *(each.as_kernel() for each in self.extensions)

    @property
    def needs_package(self) -> bool:
        """False where `package` is only the name of an extension at the top of the wheel."""
        return all(each.name != self.package for each in self.extensions)

    @property
    def uses_nvcc(self) -> bool:
        """Whether a module that is built for some target of the matrix asks for it."""
        return any(
            module.compiler == "nvcc" and not (module.is_ptx or module.is_shader)
            for kernel in self.kernels
            for target in self.targets
            for module in kernel.modules_for(target)
        )

    @property
    def uses_slang(self) -> bool:
        return VULKAN in self.targets and any(m.is_slang for kernel in self.kernels for m in kernel.modules)


def read_project(root: str | os.PathLike[str], config: ConfigSettings | None = None) -> Project:
    root = Path(os.path.abspath(root))
    settings = read_settings(config)
    pyproject = _read_pyproject(root)
    ours = pyproject.table("tool").table("ptxwheel")
    ours.allow_only("package", "kernels", "max-size", "spill-report", "extension")
    extensions = read_extensions(root, ours)
    package = ours.string("package") or next((each.name.partition(".")[0] for each in extensions), None)
    if package is None or not all(part.isidentifier() for part in package.split(".")):
        problem = "missing" if package is None else f"{package!r} cannot be imported"
        raise ours.error(
            "package", f'{problem}. Name the import package that carries the PTX, as in package = "mypkg".'
        )
    try:
        max_size = parse_size(ours.values["max-size"]) if "max-size" in ours.values else None
    except ValueError as error:
        raise ours.error("max-size", str(error)) from None
    spill_report = ours.flag("spill-report", True)
    targets = settings.archs or read_matrix(root / MATRIX_FILE)
    backend = pyproject.table("build-system").string("build-backend") or ""
    # Beside an extension, a folder of that name holds its sources, unless the project says otherwise.
    kernels = _read_kernels(root, ours) if not extensions or _has_kernels(root, ours, extensions) else ()
    if targets is DEFAULT_TARGETS and any(m.is_shader for kernel in kernels for m in kernel.modules):
        targets = (VULKAN, *targets)
    folders = [*(kernel.folder.parent for kernel in kernels[:1]), *(kernel.folder for kernel in kernels)]
    refuse_misnamed(root / MATRIX_FILE, root, folders)
    for kernel in kernels:
        if any(kernel.name == each.name for each in extensions):
            raise ours.error("extension", f"a kernel is named {kernel.name!r} too. Rename its folder.")
        _check_inside(kernel, root)
        for target in targets:
            kernel.modules_for(target)
    return Project(
        root=root,
        package=package,
        targets=targets,
        kernels=kernels,
        extensions=extensions,
        max_size=max_size if settings.max_size is None else settings.max_size,
        spill_report=spill_report if settings.spill_report is None else settings.spill_report,
        backend_path=tuple(pyproject.table("build-system").strings("backend-path")),
        settings=settings,
        name=pyproject.table("project").string("name"),
        version=pyproject.table("project").string("version"),
        is_built_by_setuptools=not re.match(_OTHER_BACKENDS, backend),
    )


def _read_pyproject(root: Path) -> Table:
    """Front ends and setuptools read this file too, and take it only as TOML defines it."""
    name = "pyproject.toml"
    try:
        text = read_bytes(root / name, name).decode()
    except UnicodeDecodeError as error:
        raise BuildError(f"{name} is not valid TOML: {error}. Save it as UTF-8.") from None
    if text.startswith("\ufeff"):
        raise BuildError(f"{name} starts with a byte-order mark. Save it as UTF-8 without one.")
    pyproject = parse_toml(text, name)
    for table in (pyproject, pyproject.table("tool")):
        for key in table.values:
            is_like_ours = re.fullmatch(r"(?i)ptx[-_]?wheels?([-_]?build)?", key)
            if is_like_ours and table.prefix + key != "tool.ptxwheel":
                raise table.error(key, "this table would be ignored. Put its keys in [tool.ptxwheel].")
    return pyproject


def read_matrix(path: Path) -> tuple[Target, ...]:
    if not os.path.lexists(path):
        return DEFAULT_TARGETS
    matrix = read_toml(path, path.name)
    matrix.allow_only("targets")
    if "targets" not in matrix.values:
        raise matrix.error("targets", 'missing. List them, as in targets = ["8.0", "9.0a"].')
    try:
        return parse_targets(matrix.values["targets"])
    except TargetError as error:
        raise matrix.error("targets", str(error)) from None


def _has_kernels(root: Path, ours: Table, extensions: tuple[ExtensionSpec, ...]) -> bool:
    folder = root / "kernels"
    paths = (path for extension in extensions for path in (*extension.sources, *extension.include))
    has_modules = any(module_files(child) or lookalikes(child, SPEC_FILE) for child in folder.glob("[!.]*"))
    return "kernels" in ours.values or (
        has_modules and not any(path.is_relative_to(folder) for path in paths)
    )


def _read_kernels(root: Path, ours: Table) -> tuple[KernelSpec, ...]:
    name = (ours.string("kernels") or "kernels").replace("\\", "/").rstrip("/")
    folder = Path(os.path.normpath(root / name))
    if not folder.is_relative_to(root):
        raise ours.error("kernels", f"{name!r} is outside the project, so an sdist could not hold it.")
    if loose := module_files(folder):
        raise BuildError(
            f"{name}/{loose[0]} belongs to no kernel. Each kernel is a folder: "
            f"move it to {name}/{Path(loose[0]).stem}/{loose[0]}."
        )
    strays = [f"{name}/{stray}" for stray in lookalikes(folder, SPEC_FILE)]
    if strays := strays + [stray for stray in lookalikes(root, SPEC_FILE) if stray == SPEC_FILE]:
        raise BuildError(
            f"{strays[0]} belongs to no kernel. Move it to a kernel's folder, as in {name}/saxpy/{SPEC_FILE}."
        )
    # A folder that holds only headers is not a kernel.
    kernels, mistakes = [], []
    for child in sorted(folder.glob("[!.]*"), key=lambda path: path.name):
        try:
            if module_files(child) or lookalikes(child, SPEC_FILE):
                kernels.append(read_kernel(child, root))
        except BuildError as error:
            mistakes.append(str(error))
    if mistakes:
        raise BuildError("\n\n".join(mistakes))
    if not kernels:
        raise BuildError(
            f"There are no kernels in {name}/. Put each in a folder of its own, as in {name}/saxpy/saxpy.cu, "
            "or name another place with `kernels` in [tool.ptxwheel] of pyproject.toml."
        )
    return tuple(kernels)


def _check_inside(kernel: KernelSpec, root: Path) -> None:
    paths = [("include", path) for path in kernel.include] + [
        ("source", path) for module in kernel.modules for path in module.sources
    ]
    for key, path in paths:
        if not path.is_relative_to(root):
            raise BuildError(
                f"{kernel.spec_file}: {key}: {path} is outside the project, so an sdist could not hold it. "
                "Copy it, or link to it, from inside."
            )
