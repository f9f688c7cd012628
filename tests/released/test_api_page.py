"""docs/api.md lists all that a public module exports."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "api.md").read_text()
PACKAGES = [*ROOT.glob("src/ptxwheel/*/__init__.py"), *ROOT.glob("[sb]*/ptxwheel*/__init__.py")]


@pytest.mark.parametrize("path", sorted(PACKAGES), ids=lambda path: path.parent.name)
def test_every_exported_name_is_listed(path):
    match = re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.MULTILINE | re.DOTALL)
    assert [name for name in (ast.literal_eval(match[1]) if match else ()) if f"`{name}`" not in PAGE] == []
