"""From `.slang` and `.spv` sources to checked SPIR-V, with its description for the manifest."""

import json
import math
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle.manifest import Constant, Field, FunctionInfo, ModuleInfo, SourceParameter
from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.errors import Error
from ptxwheel.ptx.signatures import Parameter
from ptxwheel.spirv import EntryPoint, PushConstant, SpecConstant, SpirvModule, errors_as_malformed
from ptxwheel.targets import VULKAN, format_version
from ptxwheel_build.compile import slang
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.shader_writes import written_members
from ptxwheel_build.compile.sources import Reach, stray_error
from ptxwheel_build.compile.units import ModuleBuild
from ptxwheel_build.config.kernel_spec import ModuleSpec
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.console import listed, say, warn
from ptxwheel_build.errors import BuildError

_NEWEST_SPIRV = (1, 5)
_MOST_PUSH_CONSTANT_BYTES = 128  # all that Vulkan promises
_CONSTANT_TYPES = ("int", "unsigned int", "bool")
_FAILS_TO_COMPILE = "fails to compile"


class _Shader(NamedTuple):
    compiled: slang.Compiled
    info: ModuleInfo
    was_cached: bool


def slang_requirements(project: Project) -> list[str]:
    """What a build must have installed for its shaders."""
    return [slang.REQUIREMENT] if project.uses_slang and not slang.lack_of_a_wheel() else []


def build_shaders(project: Project, modules: Sequence[ModuleBuild], cache: BuildCache) -> None:
    """Adds each module to its kernel, or notes its failure."""
    if not modules:
        return
    if VULKAN not in project.targets:
        if not project.settings.archs:
            warn(f'{listed(modules, 4)}: not shipped. Add "{VULKAN}" to the targets in {MATRIX_FILE}.')
        return
    compiler = slang.find_slang() if project.uses_slang else None
    if project.uses_slang and compiler is None:
        if not (machine := slang.lack_of_a_wheel()):
            raise BuildError(
                'slangpy is not installed. For a build with no isolation, install "ptxwheel[slang]".'
            )
        reason = f"the Slang compiler has no wheel for {machine}"
        if len(modules) == sum(len(kernel.modules) for kernel in project.kernels):
            raise BuildError(f"Nothing can be built, because {reason}. Build the wheel on another machine.")
        # The .spv modules go too, since a target with half its modules would fail only when it is used.
        warn(f"the target {VULKAN} is left out, because {reason}.")
        return
    reaches = {}
    for module in modules:
        try:
            reaches[module] = module.kernel.tree.add(module.spec)
        except Error as error:
            module.failures[VULKAN] = f"cannot be built: {error}"
    shaders = _make_all(reaches, compiler, cache, project.settings.jobs)
    for module, shader in shaders.items():
        module.kernel.modules.append(ShippedModule(VULKAN, shader.info, shader.compiled.code, "SPIR-V"))
    _excuse_libraries(reaches, shaders)


def _make_all(
    reaches: dict[ModuleBuild, Reach], compiler: slang.Slang | None, cache: BuildCache, jobs: int
) -> dict[ModuleBuild, _Shader]:
    def attempt(module: ModuleBuild) -> _Shader | None:
        try:
            return _make(module, reaches[module], compiler, cache, Path(folder))
        except Error as error:
            module.failures[VULKAN] = str(error)
            return None

    shaders, logs = {}, {""}
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder, ThreadPoolExecutor(jobs) as pool:
        for tree in dict.fromkeys(module.kernel.tree for module in reaches):
            tree.write_snapshot(Path(folder))
        for number, (module, shader) in enumerate(zip(reaches, pool.map(attempt, reaches), strict=True), 1):
            if shader is None:
                continue
            shaders[module] = shader
            if not shader.was_cached:
                say(f"[{number}/{len(reaches)}] compiled {module} for {VULKAN}")
            if shader.compiled.log not in logs:
                logs.add(shader.compiled.log)
                warn(f"in {module}:\n{shader.compiled.log}")
    if cached := [shader.was_cached for module, shader in shaders.items() if module.spec.is_slang]:
        say(f"ptxwheel: shaders: {cached.count(False)} compiled, {cached.count(True)} from the build cache")
    return shaders


def _excuse_libraries(reaches: dict[ModuleBuild, Reach], shaders: dict[ModuleBuild, _Shader]) -> None:
    """Where each file is a module, one that another shader imports need not compile by itself."""
    imported = {name for shader in shaders.values() for name in shader.compiled.files}
    failed = [module for module in reaches if module.failures and module.source not in imported]
    for module, reach in reaches.items():
        # A shader that failed does not say what it read. It reports the errors of its imports as its own.
        is_imported = module.source in imported or any(
            module.source in reaches[other].files and other.source not in reach.files for other in failed
        )
        fails_to_compile = module.failures.get(VULKAN, "").startswith(_FAILS_TO_COMPILE)
        if is_imported and fails_to_compile and not module.kernel.spec.lists_modules:
            module.failures.clear()


def _make(
    module: ModuleBuild, reach: Reach, compiler: slang.Slang | None, cache: BuildCache, snapshot: Path
) -> _Shader:
    """Raises BuildError with the rest of a sentence about the module."""
    spec, tree = module.spec, module.kernel.tree
    was_cached = True
    arguments = [
        f"./{module.source}",
        *slang.OPTIONS,
        *(f"-I{folder}" for folder in tree.include),
        *spec.options.compiler,
        *(f"-D{name}={text}" for name, text in spec.defines.items()),
    ]

    def run() -> bytes:
        nonlocal was_cached
        was_cached = False
        assert compiler
        try:
            code, log, files = compiler.compile(arguments, snapshot)
            if strays := [name for name in files if name not in reach.files]:
                raise stray_error(strays[0])
        except BuildError as error:
            raise BuildError(f"{_FAILS_TO_COMPILE} for target {VULKAN}:\n{error}") from None
        return json.dumps([log, files]).encode() + b"\n" + code

    if compiler and spec.is_slang:
        notes, _, code = cache.get(["slang", compiler.identity, arguments, reach.digest], run).partition(
            b"\n"
        )
        compiled = slang.Compiled(code, *json.loads(notes))
    else:
        compiled = slang.Compiled(tree.binary(module.source), "", [])
    try:
        return _Shader(compiled, _describe(spec, compiled.code), was_cached)
    except Error as error:
        raise BuildError(f"cannot be shipped. {error}") from None


def _describe(spec: ModuleSpec, code: bytes) -> ModuleInfo:
    spirv = SpirvModule(code)
    if spirv.version > _NEWEST_SPIRV:
        raise BuildError(
            f"It is SPIR-V {format_version(spirv.version)}, and Vulkan 1.2 reads up to "
            f"{format_version(_NEWEST_SPIRV)}. Compile it with --target-env vulkan1.2."
        )
    if not spirv.entry_points:
        raise BuildError("It has no entry point.")
    constants = {name: constant._replace(used=False) for name, constant in spec.constants.items()}
    ids: dict[str, int] = {}
    for declared in spirv.constants:
        if declared.type in _CONSTANT_TYPES or declared.name in constants:
            if ids.setdefault(declared.name, declared.id) != declared.id:
                raise BuildError(f"It has two specialization constants named {declared.name}. Rename one.")
            constants[declared.name] = _constant(declared, spec.constants.get(declared.name))
    defaults = {name: constants[name].default for name in ids}
    return ModuleInfo(
        name=spec.name,
        digest="",
        ptx_version=spirv.version,
        constants=constants,
        functions={
            entry.name: _function(entry, code, spirv.workgroup_bytes(defaults, entry.name), spec.layouts)
            for entry in spirv.entry_points
        },
        int64_type="long",
        constant_ids=ids,
        capabilities=spirv.capabilities,
    )


def _constant(declared: SpecConstant, stated: Constant | None) -> Constant:
    """kernel.toml's default and choices, or else the shader's."""
    if declared.type not in _CONSTANT_TYPES:
        raise BuildError(f"Its constant {declared.name} is a {declared.type}. Declare it int, uint or bool.")
    constant = stated or Constant(declared.default)
    if declared.type != "bool":
        return constant
    if not {constant.default, *(constant.choices or ())} <= {0, 1}:
        raise BuildError(f"Its constant {declared.name} is a bool. In kernel.toml, make it false or true.")
    return constant._replace(choices=constant.choices or (0, 1))


def _function(entry: EntryPoint, code: bytes, shared_bytes: int, layouts: bool) -> FunctionInfo:
    if entry.stage != "compute":
        raise BuildError(f"{entry.name} is a {entry.stage} shader, and only compute shaders run. Remove it.")
    if entry.descriptors:
        raise BuildError(
            f"{entry.name} binds {listed(entry.descriptors, 4)} through descriptors, which a launch does not "
            "set. Make each a pointer among its parameters, as in `uniform float* x` (in GLSL, a "
            "buffer_reference in the push-constant block)."
        )
    if entry.workgroup is None:
        raise BuildError(
            f"The workgroup size of {entry.name} is not fixed. Give [numthreads] numbers, or macros from "
            "`defines` or `variants`, and no specialization constant."
        )
    members = entry.push_constants
    if (size := max((each.offset + each.size for each in members), default=0)) > _MOST_PUSH_CONSTANT_BYTES:
        raise BuildError(
            f"The parameters of {entry.name} take {size} bytes, and push constants hold "
            f"{_MOST_PUSH_CONSTANT_BYTES}. Put some in a struct, and pass a pointer to it."
        )
    with errors_as_malformed():
        written = written_members(code, entry.block)
    marked = (each if written >> index & 1 else _as_read_only(each) for index, each in enumerate(members))
    members = tuple(sorted(map(_as_parameter, marked), key=lambda each: each.offset))
    return FunctionInfo(
        entry.name,
        tuple(Parameter(each.kind, each.size, each.alignment, each.offset) for each in members),
        shared_bytes=shared_bytes,
        source_parameters=tuple(
            SourceParameter(each.name, each.type, each.element, _fields(each) if layouts else ())
            for each in members
        ),
        workgroup=entry.workgroup,
    )


def _as_read_only(member: PushConstant) -> PushConstant:
    spelling = f"const {member.type}" if member.type.count("*") == 1 else member.type
    return member._replace(type=spelling, fields=tuple(map(_as_read_only, member.fields)))


def _as_parameter(member: PushConstant) -> PushConstant:
    """CUDA has no array parameters, so a launch takes one as it does a struct's bytes."""
    if not member.shape:
        return member
    spelling = member.type + "".join(f"[{length}]" for length in member.shape)
    return member._replace(kind="struct", type=spelling, element=None, fields=())


def _fields(struct: PushConstant) -> tuple[Field, ...]:
    return tuple(
        Field(f.name, f.type, f.element, f.kind, f.offset, f.size // math.prod(f.shape), f.shape, _fields(f))
        for f in struct.fields
    )
