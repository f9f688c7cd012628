"""docs/api.md and the code agree on what is public."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {"ptxwheel": ROOT / "src", "ptxwheel_build": ROOT / "build_backend"}


def listed_names():
    """From the rows whose first cell is a module."""
    listed = defaultdict(set)
    for module, names in re.findall(
        r"(?m)^\| `(ptxwheel[\w.]*)` \|([^|]*)\|", (ROOT / "docs/api.md").read_text()
    ):
        listed[module] |= set(re.findall(r"`(\w+)`", names))
    return listed


def exported(source):
    """A module's `__all__`, or with none, every name that a star would import."""
    names = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = [ast.unparse(each) for each in getattr(node, "targets", None) or [node.target]]
            if targets == ["__all__"]:
                return set(ast.literal_eval(node.value))
            names |= set(targets)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names |= {each.asname or each.name for each in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
    return {name for name in names if not name.startswith("_")}


def source_of(module):
    path = SOURCES[module.partition(".")[0]].joinpath(*module.split("."))
    return next(each for each in (path / "__init__.py", path.with_suffix(".py")) if each.exists()).read_text()


PACKAGES = {
    ".".join(path.parent.relative_to(folder).parts)
    for folder in SOURCES.values()
    for path in (*folder.glob("*/__init__.py"), *folder.glob("*/*/__init__.py"))
}


@pytest.mark.parametrize("module", sorted(PACKAGES | listed_names().keys()))
def test_a_module_exports_what_the_page_lists_for_it(module):
    assert exported(source_of(module)) == listed_names()[module]


def test_a_package_without_all_exports_whatever_it_holds():
    assert exported("from a import b, c as _d\nimport e\nF = 1\ndef g(): ...") == {"b", "e", "F", "g"}
