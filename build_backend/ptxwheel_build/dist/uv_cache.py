"""uv reuses the wheel of a local project until a file in its `[tool.uv] cache-keys` changes."""

import glob
import tomllib
from pathlib import Path, PurePosixPath

from ptxwheel import environment
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.errors import BuildError


def require_cache_keys(project: Project, wheel_directory: str) -> None:
    """Refuse to make a wheel that uv would go on installing after a kernel is edited."""
    if not _is_for_uvs_cache(project.root, Path(wheel_directory)):
        return
    pyproject = tomllib.loads((project.root / "pyproject.toml").read_text("utf-8"))
    keys = pyproject.get("tool", {}).get("uv", {}).get("cache-keys", [])
    patterns = [key if isinstance(key, str) else key.get("file", "") for key in keys]
    watched = {
        Path(name).as_posix()
        for pattern in patterns
        for name in glob.glob(pattern, root_dir=project.root, recursive=True, include_hidden=True)
    }
    missed = sorted(name for name in _inputs(project) - watched if (project.root / name).is_file())
    if missed:
        wanted = (
            map(_pattern_for, missed) if keys else ["pyproject.toml", MATRIX_FILE, *map(_pattern_for, missed)]
        )
        entries = ", ".join(f'{{ file = "{pattern}" }}' for pattern in dict.fromkeys(wanted))
        raise BuildError(
            f"uv would keep this wheel after an edit of {missed[-1]}, and the old kernel would run. "
            + (
                f"Add to `cache-keys` under [tool.uv] in pyproject.toml: {entries}"
                if keys
                else f"Add this to pyproject.toml:\n\n[tool.uv]\ncache-keys = [{entries}]"
            )
        )


def _is_for_uvs_cache(root: Path, wheel_directory: Path) -> bool:
    """False for `uv build`, and for an sdist or a git commit, which nobody edits."""
    builds = wheel_directory.resolve().parent
    return (
        bool(environment.UV.read())
        and builds.name.startswith("builds-v")
        and not root.resolve().is_relative_to(builds.parent)
        and not (root / "PKG-INFO").exists()
    )


def _inputs(project: Project) -> set[str]:
    names = {"pyproject.toml", MATRIX_FILE}
    for kernel in project.source_sets:
        tree = SourceTree(project.root, kernel)
        for module in kernel.modules:
            tree.add(module)
        names |= {kernel.spec_file, *tree.digests}
    return names


def _pattern_for(name: str) -> str:
    top, *rest = PurePosixPath(name).parts
    return f"{top}/**/*" if rest else top
