"""Warns of files and kernels that an author may expect in the wheel, and that are not there."""

from collections.abc import Iterable

from ptxwheel_build.compile.modules import Made
from ptxwheel_build.compile.names import plain_name
from ptxwheel_build.compile.sources import SourceTree, files_under
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import listed, warn


def warn_of_unused_sources(project: Project, trees: list[SourceTree]) -> None:
    named = {path for kernel in project.kernels for module in kernel.modules for path in module.sources}
    for name in sorted(files_under(project.root, project.kernels[0].folder.parent)):
        is_used = project.root / name in named or any(name in tree.digests for tree in trees)
        if name.lower().endswith((".cu", ".cu.txt", ".ptx")) and not is_used:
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
