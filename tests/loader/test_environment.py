"""Environment variables are read in one module, and listed on one page."""

import ast
import re
from pathlib import Path

import pytest

from ptxwheel import Error, environment

CHECKOUT = Path(__file__).parents[2]
VARIABLES = [
    *(value for value in vars(environment).values() if isinstance(value, environment.Variable)),
    *environment.TOOLKITS,
]


def test_no_other_source_file_reads_the_environment():
    readers = set()
    for path in [*CHECKOUT.glob("src/**/*.py"), *CHECKOUT.glob("build_backend/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "name", None)
            if name in ("environ", "environb", "getenv", "getenvb", "expandvars"):
                readers.add(path.relative_to(CHECKOUT).as_posix())
    assert readers == {"src/ptxwheel/environment.py"}


def test_the_page_lists_each_variable_once():
    rows = (CHECKOUT / "docs/environment.md").read_text("utf-8").splitlines()
    listed = [
        name for row in rows if row.startswith("|") for name in re.findall(r"`(\w+)`", row.split("|")[1])
    ]
    assert sorted(listed) == sorted(variable.name for variable in VARIABLES)


@pytest.mark.parametrize(
    ("variable", "right", "value", "wrong"),
    [
        (environment.DEVICE, " CPU ", "cpu", "cuda:1"),
        (environment.TUNING, "0", False, "2"),
        (environment.TUNING, "On", True, "never"),
        (environment.ALLOW_STALE, "true", True, "maybe"),
        (environment.CPU_THREADS, "3", 3, "0"),
        (environment.LOCK_TIMEOUT, "0.5", 0.5, "nan"),
        (environment.MAX_SIZE, "2 MB", 2_000_000, "big"),
        (environment.SOURCE_DATE_EPOCH, "0", 0, "today"),
    ],
)
def test_a_value_is_checked(monkeypatch, variable, right, value, wrong):
    monkeypatch.setenv(variable.name, " ")
    assert variable.read() is None
    with variable.set_to(right):
        assert variable.read() == value
    with variable.set_to(wrong), pytest.raises(Error, match=f"^{variable.name}: '{wrong}' is "):
        variable.read()
    assert variable.read() is None
