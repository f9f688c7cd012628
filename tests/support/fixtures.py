"""Fixtures for tests that build projects, or load the toy kernel."""

import logging
import os

import pytest

import ptxwheel
from tests.support import toys
from tests.support.projects import Sample


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    for name in ("ARCHS", "BUILD_JOBS", "MAX_SIZE", "SPILL_REPORT", "TARGET", "ASSEMBLER"):
        monkeypatch.delenv(f"PTXWHEEL_{name}", raising=False)
    monkeypatch.delenv("SOURCE_DATE_EPOCH", raising=False)
    monkeypatch.setenv("PTXWHEEL_ALLOW_STALE", "0")
    monkeypatch.setenv("PTXWHEEL_CACHE_DIR", str(tmp_path / "cubins"))


@pytest.fixture(autouse=True)
def root_logger_kept():
    """setuptools, called in this process, sets the root logger's level."""
    level = logging.root.level
    yield
    logging.root.setLevel(level)


@pytest.fixture
def on_cpu():
    """Loads a kernel of module "k" on the CPU device."""

    def load(bundle, name):
        symbol = bundle.info("8.0", "k").function(name).symbol
        return ptxwheel.load_ptx(bundle.ptx("8.0", "k"), device="cpu").function(symbol)

    return load


@pytest.fixture
def build_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PTXWHEEL_BUILD_CACHE", str(tmp_path / "build-cache"))
    return tmp_path / "build-cache"


@pytest.fixture
def sample(tmp_path, build_cache):
    return Sample(tmp_path / "project")


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder on the path, here and in child processes, in which the kernel "toy" is installed."""
    folder = tmp_path / "site"
    toys.install(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder
