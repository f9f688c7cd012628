import os

import pytest

from tests.support.fixtures import build_cache, on_cpu, plain_environment, root_logger_kept, sample, site

__all__ = ["build_cache", "on_cpu", "plain_environment", "root_logger_kept", "sample", "site"]


@pytest.fixture(autouse=True)
def on_windows():
    if os.name != "nt":
        pytest.skip("needs Windows' Python, which .ci/wine runs")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user's folder, which holds the temporary folder and the caches of child processes."""
    folder = tmp_path / "Jörg Müller 李雷"
    (folder / "Temp").mkdir(parents=True)
    for variable in ("TMPDIR", "TEMP", "TMP"):
        monkeypatch.setenv(variable, str(folder / "Temp"))
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(folder / "cubins"))
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(folder / "builds"))
    return folder
