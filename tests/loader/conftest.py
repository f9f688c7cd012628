import os

import pytest

from ptxwheel.cache import slot
from tests.support.fixtures import site
from tests.support.processes import WatchedPtxas

__all__ = ["site"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The root of an empty cache, with no other setting of ours in force, here or in child processes."""
    for name in ("ASSEMBLER", "CACHE_PATH", "CACHE_SIZE", "LOCK_TIMEOUT", "PTXAS", "TARGET"):
        monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(slot, "_warnings", {})
    umask = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(umask)


@pytest.fixture
def ptxas(tmp_path, monkeypatch):
    """Makes a watched ptxas the only assembler."""
    watched = WatchedPtxas(tmp_path / "watched")
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(watched.path))
    monkeypatch.setenv("PTXWHEEL_ASSEMBLER", "ptxas")
    yield watched
    watched.resume()


@pytest.fixture
def no_nvjitlink(site):
    """Child processes cannot import nvJitLink."""
    (site / "sitecustomize.py").write_text("import sys; sys.modules['cuda.bindings.nvjitlink'] = None")


@pytest.fixture
def no_ptxas(tmp_path, monkeypatch):
    monkeypatch.setenv("PTXWHEEL_PTXAS", str(tmp_path / "absent" / "ptxas"))
