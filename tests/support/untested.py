"""Leaves out the GPU tests unless they are asked for, and closes each run by saying what it did not test."""

import ast
from collections import Counter

import pytest

_REMEDIES = {"gpu": "they need a GPU: pytest -m gpu", "slow": "they are slow: ./run-tests --all"}


def pytest_configure(config):
    config.pluginmanager.register(_Untested(config))


class _Untested:
    def __init__(self, config):
        self._config, self._deselected = config, Counter()

    def pytest_collection_modifyitems(self, items):
        if "gpu" not in self._config.option.markexpr:
            self._config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
            items[:] = [item for item in items if not item.get_closest_marker("gpu")]

    def pytest_deselected(self, items):
        for item in items:
            reasons = (remedy for name, remedy in _REMEDIES.items() if item.get_closest_marker(name))
            self._deselected[next(reasons, "the arguments leave them out")] += 1

    def pytest_sessionfinish(self):
        if hasattr(self._config, "workeroutput"):  # under xdist, only the workers collect
            self._config.workeroutput["deselected"] = dict(self._deselected)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self._deselected |= Counter(getattr(node, "workeroutput", {}).get("deselected"))

    def pytest_terminal_summary(self, terminalreporter):
        cases, functions = Counter(), Counter()
        for report in terminalreporter.stats.get("skipped", ()):
            reason = report.longrepr[2].removeprefix("Skipped: ").partition("\n")[0]
            if report.when == "collect":  # the file was not imported, so its cases are unknown
                functions[reason] += _test_functions(self._config.rootpath / report.fspath)
            else:
                cases[reason] += 1
        lines = [
            *(f"{count:6,} cases: {reason}" for reason, count in (self._deselected + cases).most_common()),
            *(
                f"{count:6,} tests with all their cases: {reason}"
                for reason, count in functions.most_common()
            ),
        ]
        if lines:
            terminalreporter.section("not tested")
            terminalreporter.line("\n".join(lines))


def _test_functions(path):
    files = [path] if path.is_file() else path.rglob("test_*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    return sum(isinstance(node, ast.FunctionDef) and node.name.startswith("test_") for node in nodes)
