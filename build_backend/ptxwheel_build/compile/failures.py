"""Reports every module that failed, in one error."""

from collections.abc import Iterable

from ptxwheel.errors import Error
from ptxwheel.targets import Target, parse_targets
from ptxwheel_build.compile.units import ModuleBuild
from ptxwheel_build.config.project import MATRIX_FILE
from ptxwheel_build.console import listed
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
            module.maker.make(target)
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
