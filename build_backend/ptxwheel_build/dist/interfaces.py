"""Checks that each kernel's `interface` names a class, by reading the package's source.

Importing the package is no option, since a build does not have its dependencies. A name that may be bound
in a way that reading cannot follow passes.
"""

import ast
import difflib
import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

from ptxwheel_build.compile.sources import files_under
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import warn
from ptxwheel_build.errors import BuildError, suggestion

PackageFiles = Mapping[str, bytes | Path]
"""A distribution's files, by their paths in a wheel."""

_MOST_IMPORTS_FOLLOWED = 16


def files_of_package(package: str, folder: Path) -> dict[str, Path]:
    return {f"{package.replace('.', '/')}/{name}": folder / name for name in files_under(folder, folder)}


def check_interfaces(project: Project, files: PackageFiles) -> None:
    modules = {
        name.partition(".")[0].replace("/", ".").removesuffix(".__init__"): name
        for name in sorted(files, key=lambda name: name.endswith(".py"))
        if name.endswith((".py", ".pyc", ".pyx", ".so", ".pyd")) and "__pycache__" not in name
    }
    reader = _Reader(files, modules)
    for kernel in project.kernels:
        if kernel.interface is None:
            continue
        module, _, attribute = kernel.interface.partition(":")
        if problem := reader.problem(module, attribute.partition(".")[0], "." in attribute):
            raise BuildError(f"{kernel.spec_file}: interface: {problem}")
        if module not in modules and (close := difflib.get_close_matches(module, modules, 1, 0.75)):
            warn(
                f"{kernel.spec_file}: interface: {module} is not in this distribution, so a dependency must "
                f"provide it. Did you mean {close[0]!r}?"
            )


class _Reader:
    def __init__(self, files: PackageFiles, modules: Mapping[str, str]) -> None:
        self._files, self._modules = files, modules

    def problem(self, module: str, name: str, is_outer: bool, depth: int = 0) -> str | None:
        """Why `name` in `module` cannot be an interface class, or hold one if `is_outer`."""
        if module not in self._modules:
            return self._missing_module(module)
        tree = self._parse(module)
        if (
            tree is None
            or depth > _MOST_IMPORTS_FOLLOWED
            or (is_outer and f"{module}.{name}" in self._modules)
        ):
            return None
        bindings = list(_bindings(tree))
        if any(bound in ("__getattr__", "globals", "exec") for bound, _ in bindings):
            return None
        problems = []
        for bound, node in bindings:
            if bound in (name, "*"):
                problem = self._problem_of_binding(module, name, node, is_outer, depth)
                if problem is None:
                    return None
                problems += [problem] if bound == name else []
        classes = [bound for bound, node in bindings if isinstance(node, ast.ClassDef | ast.ImportFrom)]
        close = difflib.get_close_matches(name, classes, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else "Name a subclass of ptxwheel.Kernel."
        return problems[0] if problems else f"{self._modules[module]} defines no {name}. {remedy}"

    def _problem_of_binding(
        self, module: str, name: str, node: ast.AST, is_outer: bool, depth: int
    ) -> str | None:
        if isinstance(node, ast.ImportFrom):
            package = module if self._modules[module].endswith("/__init__.py") else module.rpartition(".")[0]
            try:
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                return None
            original = next((alias.name for alias in node.names if alias.asname == name), name)
            return self.problem(origin, original, is_outer, depth + 1)
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and not (node.decorator_list or is_outer):
            has_a_base = isinstance(node, ast.ClassDef) and node.bases
            return (
                None if has_a_base else f"{module}.{name} is not a subclass of ptxwheel.Kernel. Make it one."
            )
        return None

    def _missing_module(self, module: str) -> str | None:
        """A module is this distribution's to provide only if one of its parent packages is."""
        parts = module.split(".")
        if not any(".".join(parts[:count]) in self._modules for count in range(1, len(parts))):
            return None
        return f"the distribution has no module {module}. {suggestion(module, self._modules)}"

    def _parse(self, module: str) -> ast.Module | None:
        path = self._modules[module]
        content = self._files[path]
        try:
            source = content if isinstance(content, bytes) else content.read_bytes()
            return ast.parse(source) if path.endswith(".py") else None
        except (SyntaxError, ValueError, RecursionError):
            return None  # it may be written for a later Python


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each name that may be bound at the top of a module, with what binds it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield child.name, child
            for inner in ast.walk(child):
                yield from ((name, inner) for name in inner.names) if isinstance(inner, ast.Global) else ()
        elif isinstance(child, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name.partition(".")[0], child) for alias in child.names)
        elif isinstance(child, ast.Name):
            if isinstance(child.ctx, ast.Store) or child.id in ("globals", "exec"):
                yield child.id, child
        else:
            yield from _bindings(child)
