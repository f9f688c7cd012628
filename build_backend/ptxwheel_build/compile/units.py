"""A build's units of work: each is one module, with the targets that can share its compile."""

import bisect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.targets import Target
from ptxwheel_build.compile.modules import Maker
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.config.kernel_spec import KernelSpec, ModuleSpec
from ptxwheel_build.console import listed

# Independent thread scheduling and Ampere's instructions each change the code generated.
_GENERATIONS = [(7, 0), (8, 0)]


@dataclass
class BuiltKernel:
    spec: KernelSpec
    tree: SourceTree
    modules: list[ShippedModule] = field(default_factory=list)


@dataclass(eq=False)
class ModuleBuild:
    kernel: BuiltKernel
    spec: ModuleSpec
    failures: dict[Target, str] = field(default_factory=dict)
    """For each target that failed, the rest of a sentence that starts with the module's name."""
    maker: Maker = field(init=False)

    def __str__(self) -> str:
        return f"{self.kernel.spec.name}/{self.spec.name}"

    @property
    def source(self) -> str:
        return self.kernel.tree.name_of(self.spec.source)


@dataclass
class Unit:
    """One module, with targets that get the same PTX."""

    module: ModuleBuild
    targets: list[Target]

    def __str__(self) -> str:
        return f"{self.module} for {listed(self.targets)}"


def share_compiles(texts: Mapping[Target, Hashable | None]) -> list[list[Target]]:
    """Split targets into ascending groups, each of which can use the PTX compiled for its first.

    Plain PTX is valid for every later target, so it serves those of its generation that have the same text.
    `texts` has a digest of each target's preprocessed text, or None where that does not tell enough.
    """
    groups: dict[Hashable, list[Target]] = {}
    for target in sorted(texts):
        key: Hashable = (bisect.bisect(_GENERATIONS, target.capability), texts[target])
        # A suffix opens built-in functions that other targets lack, so such a target leads no others.
        if texts[target] is None or (target.suffix and key not in groups):
            key = target
        groups.setdefault(key, []).append(target)
    return list(groups.values())
