"""From kernels to checked PTX: compile each distinct input, then assemble each distinct output."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from ptxwheel.bundle.manifest import Constant, FunctionInfo, ModuleInfo
from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.targets import Target, Version, parse_targets
from ptxwheel_build.compile import nvrtc
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.ptx import Body, read_body, source_names
from ptxwheel_build.compile.ptxas import Assembly, PtxasCheck
from ptxwheel_build.compile.sharing import share_compiles
from ptxwheel_build.compile.sources import Sources, SourceTree
from ptxwheel_build.compile.toolchain import find_toolchain
from ptxwheel_build.compile.workers import run_all
from ptxwheel_build.config.kernel_spec import KernelSpec, ModuleSpec
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.console import say, warn
from ptxwheel_build.errors import BuildError

# Where device functions that ordinary code uses first appear.
_FEATURE_STEPS = parse_targets("6.0 6.1 7.0 7.5 8.0 9.0")


@dataclass
class BuiltKernel:
    spec: KernelSpec
    tree: SourceTree
    entries: list[ShippedModule] = field(default_factory=list)


@dataclass
class _Unit:
    """One module, with the targets that get the same PTX."""

    kernel: BuiltKernel
    module: ModuleSpec
    sources: Sources
    options: list[str]
    targets: list[Target]

    def __str__(self) -> str:
        return f"{self.kernel.spec.name}/{self.module.name} for {', '.join(map(str, self.targets))}"

    def failure(self, detail: str) -> BuildError:
        return BuildError(f"Module {self.kernel.spec.name}/{self.module.name} ({self.sources.main}) {detail}")


class _Checked(NamedTuple):
    floors: dict[Target, Version]
    assembly: Assembly
    warnings: list[str]


def build_kernels(project: Project, cache: BuildCache) -> list[BuiltKernel]:
    """Kernels that have no module for any target of the matrix are left out, with a warning."""
    nvrtc.check_targets(find_toolchain(), cache, project.targets)
    kernels = [BuiltKernel(spec, SourceTree(project.root, spec)) for spec in project.kernels]
    units = [unit for kernel in kernels for unit in _plan(kernel, project.targets)]
    if not units:
        raise BuildError(
            f"No module is built for {', '.join(map(str, project.targets))}. "
            "Add a target to the matrix, or widen `targets` in kernel.toml."
        )
    _warn_of_unused_sources(project, kernels)
    bodies = _compile_all(units, cache, project.settings.jobs)
    results = run_all(lambda pair: _check(*pair, cache), bodies, project.settings.jobs)
    warnings = []
    for number, ((unit, body), checked) in enumerate(zip(bodies, results, strict=True), 1):
        say(f"[{number}/{len(bodies)}] checked {unit}")
        unit.kernel.entries += _entries(unit, body, checked)
        warnings += [f"{unit.kernel.spec.name}/{unit.module.name} {text}" for text in checked.warnings]
    for warning in warnings:
        warn(warning)
    return [kernel for kernel in kernels if kernel.entries]


def _plan(kernel: BuiltKernel, matrix: tuple[Target, ...]) -> Iterator[_Unit]:
    modules = [(m, [target for target in matrix if target in m.targets]) for m in kernel.spec.modules]
    if unserved := [str(t) for t in matrix if not any(t in targets for _, targets in modules)]:
        warn(f"kernel {kernel.spec.name} has no module for {', '.join(unserved)}.")
    for module, targets in modules:
        sources = kernel.tree.sources(module.source)
        options = [*module.options.compiler, *(f"-D{name}={text}" for name, text in module.defines.items())]
        for group in share_compiles(sources, options, targets):
            yield _Unit(kernel, module, sources, options, group)


def _warn_of_unused_sources(project: Project, kernels: list[BuiltKernel]) -> None:
    for path in sorted(kernels[0].spec.folder.parent.rglob("*.cu")):
        name = path.relative_to(project.root).as_posix()
        if "/." not in f"/{name}" and not any(name in kernel.tree.digests for kernel in kernels):
            warn(f"{name} is in no module, so it is not shipped. Name it in a [[module]] of kernel.toml.")


def _compile_all(units: list[_Unit], cache: BuildCache, jobs: int) -> list[tuple[_Unit, Body]]:
    """Targets on which a module turns out the same are merged into one unit."""
    distinct: dict[tuple[int, str, str], tuple[_Unit, Body]] = {}
    logs: dict[str, _Unit] = {}
    fresh = 0
    results = run_all(lambda unit: _compile(unit, cache), units, jobs)
    for number, (unit, (body, log, was_cached)) in enumerate(zip(units, results, strict=True), 1):
        if not was_cached:
            fresh += 1
            say(f"[{number}/{len(units)}] compiled {unit}")
        if log and logs.setdefault(log, unit) is unit:
            warn(f"in {unit}:\n{log}")
        first, _ = distinct.setdefault((id(unit.module), body.digest, repr(body.exports)), (unit, body))
        if first is not unit:
            first.targets = sorted(first.targets + unit.targets)
    say(f"ptxwheel: {fresh} compiled, {len(units) - fresh} from the build cache")
    return list(distinct.values())


def _compile(unit: _Unit, cache: BuildCache) -> tuple[Body, str, bool]:
    try:
        ptx, log, was_cached = nvrtc.compile_ptx(
            find_toolchain(), cache, unit.sources, unit.options, unit.targets[0]
        )
        body = read_body(ptx)
    except BuildError as error:
        advice = _later_target_advice(unit, cache)
        raise unit.failure(f"does not compile for target {unit.targets[0]}:\n{error}{advice}") from None
    if not body.signatures:
        raise unit.failure(
            f"has no kernel for target {unit.targets[0]}. Add a __global__ function, instantiate a template "
            "(`template __global__ void k<float>(float*);`), give the module `targets`, or name a file of "
            "helpers .cuh."
        )
    if undeclared := sorted(body.placeholders - unit.module.constants.keys()):
        raise unit.failure(
            f"uses the constant {undeclared[0]}, which has no default. Add `{undeclared[0]} = false` or "
            f"another value under [constants] in {unit.kernel.spec.spec_file}."
        )
    return body, log, was_cached


def _later_target_advice(unit: _Unit, cache: BuildCache) -> str:
    """The compiler calls a function that the target lacks undefined, which does not say what is wrong."""
    for target in _FEATURE_STEPS:
        if target > unit.targets[0]:
            with suppress(BuildError):
                nvrtc.compile_ptx(find_toolchain(), cache, unit.sources, unit.options, target)
                return (
                    f"\n\nIt does compile for {target}. If it needs a GPU that new, drop the older "
                    f'targets from {MATRIX_FILE}, or give the module `targets = ">={target}"` '
                    f"in {unit.kernel.spec.spec_file}."
                )
    return ""


def _check(unit: _Unit, body: Body, cache: BuildCache) -> _Checked:
    """The quick check for every target, and a full assembly for the oldest, which allows the least."""
    assembler = PtxasCheck(find_toolchain(), cache, body, unit.module.options.assembler)
    used = {name: unit.module.constants[name] for name in sorted(body.placeholders)}
    defaults = {name: constant.default for name, constant in used.items()}
    all_on = {name: _switched_on(constant) for name, constant in used.items()}
    oldest = unit.targets[0]
    try:
        floors = assembler.floors(unit.targets, defaults)
        plain = assembler.assemble(floors[oldest], oldest, defaults)
        busiest = plain if all_on == defaults else assembler.assemble(floors[oldest], oldest, all_on)
    except BuildError as error:
        raise unit.failure(f"does not assemble {error}") from None
    troubles, more_troubles = _troubles(plain), _troubles(busiest)
    warnings = [f"on {oldest}: {text}" for text in troubles] + [
        f"on {oldest} with every constant on: {text}" for text in more_troubles if text not in troubles
    ]
    return _Checked(floors, plain, warnings)


def _switched_on(constant: Constant) -> int:
    return constant.choices[-1] if constant.choices else constant.default or 1


def _troubles(assembly: Assembly) -> list[str]:
    names = source_names(assembly.usage)
    return assembly.warnings + [
        f"{names[symbol]} spills {usage.spill_bytes} bytes ({usage.registers} registers)"
        for symbol, usage in assembly.usage.items()
        if usage.spill_bytes
    ]


def _entries(unit: _Unit, body: Body, checked: _Checked) -> Iterator[ShippedModule]:
    functions = {
        name: FunctionInfo(symbol, body.signatures[symbol], *checked.assembly.usage[symbol])
        for symbol, name in source_names(body.signatures).items()
    }
    constants = {
        name: c._replace(used=name in body.placeholders) for name, c in unit.module.constants.items()
    }
    for target, version in checked.floors.items():
        info = ModuleInfo(
            name=unit.module.name,
            digest="",
            ptx_version=version,
            whole_program=body.needs_whole_program,
            assembler_options=unit.module.options.assembler,
            constants=constants,
            exports=body.exports,
            functions=functions,
            measured_on=str(unit.targets[0]),
        )
        yield ShippedModule(target, info, body.text, family=unit.sources.main)
