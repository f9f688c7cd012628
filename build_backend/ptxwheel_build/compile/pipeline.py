"""From kernels to checked PTX: preprocess every module, compile each distinct text, check each distinct PTX.

A module that fails drops out, the others go on, and all the failures are reported together.
"""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ptxwheel.bundle.outline import choices_of
from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.errors import Error
from ptxwheel.targets import VULKAN, Target, parse_targets
from ptxwheel_build.compile.alternatives import split_at
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.checks import Checked, check, check_against_spec, used_constants
from ptxwheel_build.compile.compiler import Compiler
from ptxwheel_build.compile.modules import CudaSources, Made, PtxFile
from ptxwheel_build.compile.nvcc import Nvcc
from ptxwheel_build.compile.nvrtc import Nvrtc
from ptxwheel_build.compile.outlines import cached_outline
from ptxwheel_build.compile.ptxas import PtxasCheck
from ptxwheel_build.compile.shaders import build_shaders
from ptxwheel_build.compile.shortfalls import raise_failures, warn_of_unused_sources, warn_of_unused_templates
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.compile.units import BuiltKernel, ModuleBuild, Unit, share_compiles
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import listed, say, warn
from ptxwheel_build.errors import BuildError

Result = TypeVar("Result")


def build_kernels(project: Project, cache: BuildCache) -> list[BuiltKernel]:
    """Kernels that have no module for any target of the matrix are left out, with a warning."""
    build = _Build(project, cache)
    build_shaders(project, build.shaders, cache)
    raise_failures(build.shaders)
    units = build.plan()
    with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
        for kernel in build.kernels:
            kernel.tree.write_snapshot(Path(folder))
        with contextlib.chdir(folder), _collecting_seldom():
            made = build.compile(build.share(units))
            build.check(made)
            raise_failures(build.modules)
    for kernel in build.kernels:
        warn_of_unused_templates(kernel.spec.name, (m for unit, m in made if unit.module.kernel is kernel))
    return [kernel for kernel in build.kernels if kernel.modules]


class _Build:
    def __init__(self, project: Project, cache: BuildCache) -> None:
        self._project, self._cache = project, cache
        self.kernels = [BuiltKernel(spec, SourceTree(project.root, spec)) for spec in project.kernels]
        modules = [ModuleBuild(kernel, spec) for kernel in self.kernels for spec in kernel.spec.modules]
        self.shaders = [module for module in modules if module.spec.is_shader]
        self.modules = [module for module in modules if not module.spec.is_shader]
        self._compiler = functools.cache(self._start_compiler)

    def plan(self) -> list[Unit]:
        """One unit for each module and target."""
        matrix = self._project.targets
        self._refuse_unknown_targets()
        units = []
        passed_over: dict[tuple[str, str], list[ModuleBuild]] = {}
        for module in self.modules:
            wanted = module.spec.targets_within(matrix)
            if not (wanted and self._prepare(module, wanted[0])):
                continue
            refusals = {target: why for target in wanted if (why := module.maker.refusal(target))}
            units += [Unit(module, [target]) for target in wanted if target not in refusals]
            if refusals:
                passed_over.setdefault((listed(refusals), min(refusals.values())), []).append(module)
        for (targets, why), modules in passed_over.items():
            warn(f"{listed(modules, 4)}: not shipped for {targets}, because {why}.")
        if any(module.failures for module in self.modules):
            return units
        for kernel in self.kernels:
            own = [unit for unit in units if unit.module.kernel is kernel]
            served = {unit.targets[0] for unit in own if not unit.module.spec.addon_target}
            served |= {shipped.target for shipped in kernel.modules}
            kinds = {module.is_shader for module in kernel.spec.modules}
            expected = [target for target in matrix if (target == VULKAN) in kinds] or matrix
            if unserved := [target for target in expected if target not in served]:
                warn(f"kernel {kernel.spec.name} has no module for {listed(unserved)}.")
        if not units and not any(kernel.modules for kernel in self.kernels):
            reasons = "".join(f"{listed(modules, 4)}: {why}. " for (_, why), modules in passed_over.items())
            raise BuildError(
                f"No module is built for {listed(matrix)}. {reasons}"
                "Add a target to the matrix, or widen `targets` in kernel.toml."
            )
        warn_of_unused_sources(self._project, [kernel.tree for kernel in self.kernels])
        return units

    def share(self, units: list[Unit]) -> list[Unit]:
        """Merge the targets on which the compiler would read the same text."""
        texts: dict[ModuleBuild, dict[Target, Hashable | None]] = {}
        for _, unit, text in self._stage(_preprocess, units):
            texts.setdefault(unit.module, {})[unit.targets[0]] = text
        return [Unit(module, group) for module in texts for group in share_compiles(texts[module])]

    def compile(self, units: list[Unit]) -> list[tuple[Unit, Made]]:
        """Merge the targets on which a module turns out the same."""
        distinct: dict[Hashable, tuple[Unit, Made]] = {}
        logs = set()
        fresh = cached = 0
        for number, unit, results in self._stage(functools.partial(_compile, self._cache), units):
            made = results[0][1]
            if not made.was_cached:
                fresh += 1
                say(f"[{number}/{len(units)}] compiled {unit}")
            cached += made.was_cached and not unit.module.spec.is_ptx
            if made.log and made.log not in logs:
                logs.add(made.log)
                warn(f"in {unit}:\n{made.log}")
            for targets, made in results:
                body = made.body
                facts = repr((body.exports, body.instances, body.type_symbols, made.int64_type, made.layouts))
                first, _ = distinct.setdefault(
                    (unit.module, body.digest, facts), (Unit(unit.module, []), made)
                )
                first.targets = sorted(first.targets + targets)
        if units:
            say(f"ptxwheel: {fresh} compiled, {cached} from the build cache")
        return list(distinct.values())

    def check(self, results: list[tuple[Unit, Made]]) -> None:
        made = {id(unit): result for unit, result in results}

        def work(unit: Unit) -> Checked:
            spec, result = unit.module.spec, made[id(unit)]
            ptxas = PtxasCheck(unit.module.maker.toolchain, self._cache, result.body, spec.options.assembler)
            with _failing_as("does not assemble "):
                return check(spec, result, unit.targets, ptxas, self._project.spill_report)

        warnings = []
        for number, unit, checked in self._stage(work, [unit for unit, _ in results]):
            say(f"[{number}/{len(results)}] checked {unit}")
            body, is_addon = made[id(unit)].body, bool(unit.module.spec.addon_target)
            unit.module.kernel.modules += [
                ShippedModule(target, info, body.text, unit.module.source, body.source_lines, is_addon)
                for target, info in checked.infos.items()
            ]
            warnings += [f"{unit.module} {warning}" for warning in checked.warnings]
        for warning in warnings:
            warn(warning)

    def _stage(
        self, work: Callable[[Unit], Result], units: Sequence[Unit]
    ) -> Iterator[tuple[int, Unit, Result]]:
        """The number, unit and result of each that succeeds, in order. Failures are kept in the modules."""

        def attempt(unit: Unit) -> list[Result]:
            # Only the failure on the oldest target is reported, so later targets need not be tried.
            if not any(target < unit.targets[0] for target in list(unit.module.failures)):
                try:
                    return [work(unit)]
                except Error as error:
                    unit.module.failures[unit.targets[0]] = str(error)
            return []

        # The compiler and the assembler both release the GIL.
        with ThreadPoolExecutor(self._project.settings.jobs) as pool:
            for index, outcome in enumerate(pool.map(attempt, units)):
                yield from ((index + 1, units[index], result) for result in outcome)

    def _prepare(self, module: ModuleBuild, target: Target) -> bool:
        spec, tree = module.spec, module.kernel.tree
        compiler = None if spec.is_ptx else self._compiler(spec.compiler)
        try:
            module.maker = (
                CudaSources(spec, tree, *compiler, self._cache) if compiler else PtxFile(spec, tree)
            )
        except Error as error:
            module.failures[target] = f"cannot be built: {error}"
        return not module.failures

    def _start_compiler(self, name: str) -> tuple[Compiler, list[Target]]:
        compiler: Compiler = Nvcc() if name == "nvcc" else Nvrtc()
        known = self._cache.get(
            ["targets", compiler.identity], lambda: listed(compiler.capabilities()).encode()
        )
        return compiler, list(parse_targets(known.decode()))

    def _refuse_unknown_targets(self) -> None:
        """A target that only one of two compilers knows gives a warning for the other's modules instead."""
        if all(module.spec.compiler == "nvcc" or module.spec.is_ptx for module in self.modules):
            return  # such a project need not have NVRTC, and `plan` warns of each target that it leaves out
        if not (matrix := [target for target in self._project.targets if target != VULKAN]):
            return
        names = ["nvrtc", "nvcc"] if self._project.uses_nvcc else ["nvrtc"]
        known = sorted({target for name in names for target in self._compiler(name)[1]})
        if lacking := [t for t in matrix if Target(*t.capability) not in known]:
            tools = " and ".join(
                f"{name} {self._compiler(name)[0].toolchain.release}" for name in sorted(names)
            )
            raise BuildError(
                f"{tools} cannot compile for {listed(lacking)}. Choose from: {listed(known)}. "
                "Later GPUs run the PTX of an earlier target."
            )


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Reading PTX makes so many small objects that Python's collector would take a quarter of its time."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, 1)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def _failing_as(lead: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise BuildError(f"{lead}{error}") from None


def _preprocess(unit: Unit) -> Hashable | None:
    with _failing_as(f"does not compile for target {unit.targets[0]}:\n"):
        return unit.module.maker.fingerprint(unit.targets[0])


def _compile(cache: BuildCache, unit: Unit) -> list[tuple[list[Target], Made]]:
    """One compile, whose PTX may differ between its targets in inline assembly."""
    module, target = unit.module, unit.targets[0]
    with _failing_as(f"does not compile for target {target}:\n"):
        first = module.maker.make(target, target)
        oldest, *later = split_at(first.thresholds, unit.targets)
        results = [(oldest, first), *((group, module.maker.make(target, group[0])) for group in later)]
    for targets, made in results:
        check_against_spec(module.spec, made, targets[0], module.kernel.spec.spec_file)
        if not first.was_cached:  # this holds the GIL, so it is best done while the other threads compile
            cached_outline(cache, made.body.text, choices_of(used_constants(module.spec, made)))
    return results
