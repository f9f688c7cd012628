"""The records that pass through the stages of a build."""

from dataclasses import dataclass, field

from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.targets import Target
from ptxwheel_build.compile.modules import Maker
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.config.kernel_spec import KernelSpec, ModuleSpec
from ptxwheel_build.console import listed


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
