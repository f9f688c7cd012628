"""Tells an author what a build could not ship: the modules that failed, and files and templates left out."""

from collections.abc import Iterable

from ptxwheel.errors import Error
from ptxwheel.targets import Target, parse_targets
from ptxwheel_build.compile.modules import Made
from ptxwheel_build.compile.names import plain_name
from ptxwheel_build.compile.sources import SourceTree, files_under
from ptxwheel_build.compile.units import ModuleBuild
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.console import listed, warn
from ptxwheel_build.errors import BuildError

# Where device functions that ordinary code uses first appear.
_FEATURE_STEPS = parse_targets("6.0 6.1 7.0 7.5 8.0 9.0")
_MOST_FAILURES_SHOWN = 8


def raise_failures(modules: Iterable[ModuleBuild]) -> None:
    """Each module's failure on its oldest target. Variants that fail alike are reported once."""
    alike: dict[tuple[str, str], list[ModuleBuild]] = {}
    for module in modules:
        if module.failures:
            alike.setdefault((module.source, module.failures[min(module.failures)]), []).append(module)
    reports = []
    for (source, failure), (module, *others) in list(alike.items())[:_MOST_FAILURES_SHOWN]:
        advice = _later_target_advice(module) if failure.startswith("does not compile") else ""
        same = f"\n\nThe same goes for {listed(others, 4)}." if others else ""
        reports.append(f"Module {module} ({source}) {failure}{advice}{same}")
    if rest := [module for group in list(alike.values())[_MOST_FAILURES_SHOWN:] for module in group]:
        reports.append(f"These fail too: {listed(rest, 20)}.")
    if reports:
        raise BuildError("\n\n".join(reports))


def _later_target_advice(module: ModuleBuild) -> str:
    """The compiler calls a function that the target lacks undefined, which does not say what is wrong."""

    def compiles_for(target: Target) -> bool:
        try:
            module.maker.make(target, target)
        except Error:
            return False
        return True

    later = [t for t in _FEATURE_STEPS if t > min(module.failures) and not module.maker.refusal(t)]
    if not later or not compiles_for(later[-1]):
        return ""
    target = next(filter(compiles_for, later))
    return (
        f"\n\nIt does compile for {target}. If it needs a GPU that new, drop the older targets from "
        f'{MATRIX_FILE}, or give the module `targets = ">={target}"` in {module.kernel.spec.spec_file}.'
    )


def warn_of_unused_sources(project: Project, trees: list[SourceTree]) -> None:
    named = {path for kernel in project.kernels for module in kernel.modules for path in module.sources}
    suffixes: tuple[str, ...] = ".cu", ".cu.txt", ".ptx", ".spv"
    # Only compiling a shader shows which others it imports.
    if any(name.endswith(".slang") for tree in trees for name in tree.digests) or not any(
        path.suffix == ".slang" for path in named
    ):
        suffixes += (".slang",)
    for name in sorted(files_under(project.root, project.kernels[0].folder.parent)):
        is_used = project.root / name in named or any(name in tree.digests for tree in trees)
        if name.lower().endswith(suffixes) and not is_used:
            warn(f"{name} is in no module, so it is not shipped. Name it in a [[module]] of kernel.toml.")


def warn_of_unused_templates(kernel: str, results: Iterable[Made]) -> None:
    """A template counts as used if any module of the kernel has an instance of it on any target."""
    templates: set[str] = set()
    symbols: set[str] = set()
    for made in results:
        templates |= {found.name for found in made.kernels if found.is_template and found.in_project}
        symbols |= made.body.signatures.keys()
    if missing := sorted(templates - set(map(plain_name, symbols))):
        warn(
            f"kernel {kernel} does not ship {listed(missing, 8)}, because nothing "
            f"instantiates the template. To ship an instance, add to a [[module]] of kernel.toml "
            f'`instantiate = {{ name = "{missing[0]}<...>" }}`.'
        )
