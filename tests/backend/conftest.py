import subprocess

import pytest

from ptxwheel_build.compile.nvrtc import Nvrtc
from tests.support.fixtures import build_cache, on_cpu, plain_environment, root_logger_kept, sample  # noqa: F401


@pytest.fixture
def compiles(monkeypatch):
    """The source file and `-arch` of each real run of the compiler."""
    seen = []
    real = Nvrtc.compile

    def spy(self, request, appendix):
        seen.append((request.source, request.target.compute.removeprefix("compute_")))
        return real(self, request, appendix)

    monkeypatch.setattr(Nvrtc, "compile", spy)
    return seen


@pytest.fixture
def assemblies(monkeypatch):
    """The `-arch` of each real run of ptxas."""
    seen = []
    real = subprocess.run

    def spy(command, **options):
        if "ptxas" in str(command[0]):
            seen.append(command[1].removeprefix("-arch="))
        return real(command, **options)

    monkeypatch.setattr(subprocess, "run", spy)
    return seen
