"""Expands a kernel's folder, and its kernel.toml if it has one, into modules. Needs no CUDA library."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ptxwheel.bundle.manifest import Constant
from ptxwheel.bundle.staleness import module_files
from ptxwheel.errors import TargetError
from ptxwheel.targets import VULKAN, Target, parse_target
from ptxwheel_build.config.macros import check_identifier, read_axis, read_constant, read_defines
from ptxwheel_build.config.near_misses import refuse_misnamed, refuse_stray_keys
from ptxwheel_build.config.options import Options, slang_options, sort_options
from ptxwheel_build.config.tables import Table, parse_toml
from ptxwheel_build.config.target_ranges import TargetRanges, parse_ranges
from ptxwheel_build.config.text import decode, read_bytes
from ptxwheel_build.errors import BuildError, suggestion

SPEC_FILE = "kernel.toml"
COMPILERS = ("nvrtc", "nvcc")
MAX_VARIANTS = 512
"""The most modules that one `[[module]]` may expand to."""

_TOP_KEYS = ("interface", "include")
_MODULE_KEYS = ("name", "source", "targets", "addon-target", "variants", "instantiate")
_SHARED_KEYS = ("compiler", "headers", "options", "defines", "constants", "layouts", "source-lines")
_CUDA_KEYS = ("compiler", "headers", "instantiate")
_LIKE_SHADERS = (".slang", ".spv", ".spirv", ".spvasm", ".hlsl", ".glsl", ".comp", ".wgsl")
_PLACEHOLDER = r"\{([^{}]*)\}"


@dataclass(frozen=True)
class ModuleSpec:
    """One variant of a module. The default is to compile one file with NVRTC."""

    name: str
    source: Path
    defines: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Constant] = field(default_factory=dict)
    options: Options = field(default_factory=Options)
    targets: TargetRanges = field(default_factory=TargetRanges)
    linked: tuple[Path, ...] = ()
    """The source files after the first."""
    compiler: str = COMPILERS[0]
    headers: tuple[str, ...] = ()
    """Distributions whose headers may be included."""
    instantiate: Mapping[str, str] = field(default_factory=dict)
    """C++ names of kernels, such as "gemm<float, 64>", by the short names that they are shipped under."""
    layouts: bool = True
    """Whether the bundle records the fields of struct parameters."""
    source_lines: bool = True
    """Whether it records the line of source behind each line of PTX."""
    addon_target: Target | None = None
    """An add-on is built for this alone, and is offered beside the modules of each target that it runs on."""

    @property
    def sources(self) -> tuple[Path, ...]:
        return self.source, *self.linked

    @property
    def is_ptx(self) -> bool:
        return self.source.suffix == ".ptx"

    @property
    def is_slang(self) -> bool:
        return self.source.suffix == ".slang"

    @property
    def is_shader(self) -> bool:
        return self.source.suffix in (".slang", ".spv")

    def is_for(self, target: Target) -> bool:
        if self.addon_target:
            return self.addon_target.runs_on(target)
        return target == VULKAN if self.is_shader else target in self.targets

    def targets_within(self, matrix: Iterable[Target]) -> list[Target]:
        """Those that it is compiled for."""
        return list(dict.fromkeys(self.addon_target or target for target in matrix if self.is_for(target)))


@dataclass(frozen=True)
class KernelSpec:
    name: str
    folder: Path
    modules: tuple[ModuleSpec, ...]
    spec_file: str
    """How messages name kernel.toml, which need not exist."""
    include: tuple[Path, ...] = ()
    interface: str | None = None
    lists_modules: bool = False
    """False where each `.cu` and `.slang` file is a module."""

    def modules_for(self, target: Target | str) -> list[ModuleSpec]:
        target = parse_target(target)
        chosen: dict[str, ModuleSpec] = {}
        for module in self.modules:
            if module.is_for(target) and chosen.setdefault(module.name, module) is not module:
                raise BuildError(
                    f"{self.spec_file}: two modules are named {module.name!r} on target {target}. "
                    f'Rename one, or give them `targets` that do not overlap ("!={target}" excludes it).'
                )
        return list(chosen.values())


def modules_for(folder: str | os.PathLike[str], target: Target | str) -> list[ModuleSpec]:
    """The modules that the kernel in `folder` has for one target."""
    return read_kernel(folder).modules_for(target)


def read_kernel(folder: str | os.PathLike[str], root: Path | None = None) -> KernelSpec:
    """Messages name files relative to `root`, where it is given."""
    folder = Path(os.path.abspath(folder))
    path = folder / SPEC_FILE
    spec_file = (path.relative_to(root) if root else path).as_posix()
    refuse_misnamed(path, root)
    text = decode(read_bytes(path, spec_file), spec_file) if os.path.lexists(path) else ""
    top = parse_toml(text, spec_file)
    for table in (top, *top.tables("module")):
        if "compact" in table.values:
            raise table.error("compact", "every module is stored compactly. Remove this key.")
    top.allow_only(*_TOP_KEYS, *_SHARED_KEYS, "module")
    refuse_stray_keys(text, spec_file, (*_TOP_KEYS, *_SHARED_KEYS, *_MODULE_KEYS))
    modules = [module for table in top.tables("module") for module in _expand(table, top, folder)]
    files = [] if modules else [folder / name for name in module_files(folder)]
    by_file = [with_settings(ModuleSpec(file.stem, file), top) for file in files]
    if not modules and not by_file:
        raise top.error(
            "module", "the kernel has no modules. Add a .cu or .slang file beside this file, or a [[module]]."
        )
    if all(module.is_shader for module in modules or by_file):
        _refuse_keys(top, _CUDA_KEYS, "this is for CUDA sources, and the kernel has only shaders. Remove it.")
        _refuse_keys(top, ["options"], "here they are for CUDA sources. Give Slang's in a [[module]].")
    include = tuple(_include_folders(top, folder))
    interface = top.string("interface")
    if interface is not None and not re.fullmatch(r"[\w.]+:[\w.]+", interface):
        raise top.error("interface", f'expected "package.module:Class", not {interface!r}.')
    return KernelSpec(
        folder.name, folder, tuple(modules or by_file), spec_file, include, interface, bool(modules)
    )


def _expand(table: Table, top: Table, folder: Path) -> Iterator[ModuleSpec]:
    if misplaced := [key for key in _TOP_KEYS if key in table.values]:
        raise table.error(
            misplaced[0], "this belongs to the whole kernel. Move it above the first [[module]]."
        )
    table.allow_only(*_MODULE_KEYS, *_SHARED_KEYS)
    first, *linked = _sources(table, folder)
    base = ModuleSpec("", first, linked=tuple(linked), instantiate=_instances(table.table("instantiate")))
    base = with_settings(base, top, table)
    if base.is_ptx:
        _refuse_compiler_settings(table)
    if base.is_shader:
        _check_shader_settings(table, base)
    elif "addon-target" in table.values:
        base = replace(base, addon_target=_addon_target(table))
    elif "targets" in table.values:
        try:
            base = replace(base, targets=parse_ranges(table.values["targets"]))
        except TargetError as error:
            raise table.error("targets", str(error)) from None
    variants = table.table("variants")
    axes = {axis: read_axis(variants, axis) for axis in variants.values}
    if (count := math.prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise table.error(
            "variants",
            f"{count} combinations are past the limit of {MAX_VARIANTS}. "
            "Move the axes that change no type or tile shape to [constants].",
        )
    pieces = re.split(_PLACEHOLDER, _name_pattern(table, base.source, axes))
    for labels in itertools.product(*axes.values()):
        chosen = dict(zip(axes, labels, strict=True))
        name = "".join(chosen[piece] if index % 2 else piece for index, piece in enumerate(pieces))
        defines = dict(base.defines)
        for axis, label in chosen.items():
            defines.update(axes[axis][label])
        yield replace(base, name=name, defines=defines)


def _addon_target(table: Table) -> Target:
    _refuse_keys(table, ["targets"], "an add-on is built for its `addon-target` alone. Remove one of them.")
    try:
        target = parse_target(table.string("addon-target"))
    except TargetError as error:
        raise table.error("addon-target", str(error)) from None
    if not target.suffix:
        raise table.error(
            "addon-target", f'expected a target with a suffix, such as "10.0f". For {target}, use `targets`.'
        )
    return target


def with_settings(module: ModuleSpec, *tables: Table) -> ModuleSpec:
    """Add the keys that both the top level and a `[[module]]` may have. A later table wins."""
    compiler = next(filter(None, [_compiler(table) for table in reversed(tables)]), module.compiler)
    for table in tables:
        try:
            options = _options(table, module, compiler, is_top=table is tables[0])
        except ValueError as error:
            raise table.error("options", str(error)) from None
        # Defines come last on the command line, so an inherited one would beat this table's -D or -U.
        in_options = {word[2:].partition("=")[0] for word in options.compiler if word[:2] in ("-D", "-U")}
        inherited = {name: text for name, text in module.defines.items() if name not in in_options}
        constants = table.table("constants")
        module = replace(
            module,
            compiler=compiler,
            layouts=table.flag("layouts", module.layouts),
            source_lines=table.flag("source-lines", module.source_lines),
            headers=tuple(dict.fromkeys([*module.headers, *_headers(table)])),
            defines={**inherited, **read_defines(table, "defines")},
            constants={
                **module.constants,
                **{name: read_constant(constants, name) for name in constants.values},
            },
            options=Options(
                module.options.compiler + options.compiler, module.options.assembler + options.assembler
            ),
        )
    return module


def _options(table: Table, module: ModuleSpec, compiler: str, *, is_top: bool) -> Options:
    """Those at the top level are for CUDA, and shaders share only their macros."""
    if module.is_shader and not is_top:
        return slang_options(table.strings("options"))
    options = sort_options(table.strings("options"), compiler)
    return (
        Options(tuple(word for word in options.compiler if word[:2] == "-D")) if module.is_shader else options
    )


def _compiler(table: Table) -> str | None:
    name = table.string("compiler")
    if name and name.lower() not in COMPILERS:
        raise table.error("compiler", f"{name!r} is unknown. {suggestion(name, COMPILERS)}")
    return name and name.lower()


def _headers(table: Table) -> Iterator[str]:
    for name in map(str.strip, table.strings("headers")):
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name) or name.endswith((".h", ".hpp", ".cuh")):
            raise table.error(
                "headers",
                f'{name!r} is not the name of a distribution, such as "nvidia-cutlass". Its version goes in '
                "[build-system] requires, and a folder of the project goes under `include`.",
            )
        yield name


def _instances(table: Table) -> dict[str, str]:
    for name in table.values:
        check_identifier(table, name)
        if re.search(r"[\n\0;]", table.string(name) or ""):
            raise table.error(name, 'expected the C++ name of one kernel, such as "gemm<float, 64>".')
    return {name: text.strip() for name, text in table.values.items()}


def _sources(table: Table, folder: Path) -> list[Path]:
    name, sources = table.string("name"), [source.strip() for source in table.strings("source")]
    if not sources and (name is None or "{" in name):
        raise table.error("source", 'missing. Name the file to compile, as in source = "kernel.cu".')
    if not sources:
        sources = [next((file for file in module_files(folder) if Path(file).stem == name), f"{name}.cu")]
    paths = {_beside(folder, source): source for source in sources}
    for path, source in paths.items():
        if not os.path.isfile(path):
            others = module_files(folder) + sorted(
                f.name for f in folder.glob("[!.]*") if f.suffix in (".ptx", ".spv")
            )
            remedy = suggestion(source, others) if others else "Paths start at the kernel's folder."
            raise table.error("source", f"there is no file {source!r}. {remedy}")
        if path.suffix.lower() in _LIKE_SHADERS and path.suffix not in (".slang", ".spv"):
            raise table.error(
                "source", f"a shader is Slang in a .slang file, or SPIR-V in a .spv file, not {source!r}."
            )
        if path.suffix == ".slang" and len(paths) > 1:
            raise table.error("source", f"a shader has one source. Have {source!r} import the others.")
        if path.suffix in (".ptx", ".spv") and len(paths) > 1:
            raise table.error("source", f"{source!r} is a whole module. Give it a [[module]] of its own.")
    return list(paths)


def _refuse_compiler_settings(table: Table) -> None:
    given: list[str] = [
        key for key in ("compiler", "headers", "defines", "variants", "instantiate") if key in table.values
    ]
    if set(sort_options(table.strings("options"), "nvcc").compiler) - {"-lineinfo"}:
        given.append("options")
    if given:
        raise table.error(given[0], "a .ptx source is not compiled, so this would have no effect. Remove it.")


def _check_shader_settings(table: Table, module: ModuleSpec) -> None:
    _refuse_keys(
        table,
        [*_CUDA_KEYS, "addon-target"],
        "this is for CUDA sources, and would have no effect on a shader. Remove it.",
    )
    if not module.is_slang:
        problem = "a .spv source is not compiled, so this would have no effect. Remove it."
        _refuse_keys(table, ["defines", "variants", "options"], problem)
    if table.values.get("targets", str(VULKAN)) not in (str(VULKAN), [str(VULKAN)]):
        raise table.error("targets", f"a shader is built for {VULKAN}, and nothing else. Remove this key.")


def _refuse_keys(table: Table, keys: Iterable[str], problem: str) -> None:
    for key in keys:
        if key in table.values:
            raise table.error(key, problem)


def _include_folders(top: Table, folder: Path) -> Iterator[Path]:
    for name in top.strings("include"):
        if not os.path.isdir(_beside(folder, name)):
            raise top.error("include", f"there is no folder {name!r}. Paths start at the kernel's folder.")
        yield _beside(folder, name)


def _beside(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / name.replace("\\", "/")))


def _name_pattern(table: Table, source: Path, axes: Mapping[str, Mapping[str, object]]) -> str:
    pattern = table.string("name") or "".join([source.stem, *(f"_{{{axis}}}" for axis in axes)])
    named = re.findall(_PLACEHOLDER, pattern)
    for axis in named:
        if axis not in axes:
            remedy = suggestion(axis, axes) if axes else "Add it to `variants`."
            raise table.error("name", f"{{{axis}}} is not an axis of `variants`. {remedy}")
    for axis, labels in axes.items():
        if axis not in named and len(labels) > 1:
            raise table.error("name", f"{pattern!r} would name several variants. Put {{{axis}}} in it.")
    return pattern
