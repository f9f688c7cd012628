"""The summary that a build prints at its end."""

from collections.abc import Iterator, Mapping

from ptxwheel.bundle import Bundle
from ptxwheel.targets import format_version, oldest_driver
from ptxwheel_build.console import say


def print_report(bundles: Mapping[str, bytes], outcome: str) -> None:
    for name, data in bundles.items():
        say("\n".join(_describe(Bundle(data, name))))
    say(f"ptxwheel: {outcome}")


def format_size(size: int) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _describe(bundle: Bundle) -> Iterator[str]:
    yield f"ptxwheel: kernel {bundle.kernel}, {format_size(bundle.size)}"
    yield f"  {'target':<8}{'modules':<9}{'oldest driver':<18}modules that spill"
    for target in bundle.targets:
        modules = bundle.modules(target).values()
        cuda, branch = oldest_driver(bundle.oldest_cuda(target))
        driver = f"CUDA {format_version(cuda)}" + (f" ({branch})" if branch else "")
        spilling = [info for info in modules if any(f.spill_bytes for f in info.functions.values())]
        elsewhere = sorted({info.measured_on for info in spilling} - {str(target)})
        note = f" (as assembled for {', '.join(elsewhere)})" if elsewhere else ""
        yield f"  {target!s:<8}{len(modules):<9}{driver:<18}{len(spilling)}{note}"
