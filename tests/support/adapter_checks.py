"""Ways to see whether a call ran on the kernels or went to PyTorch."""

import contextlib
import warnings

import pytest

from ptxwheel.torch import FallbackWarning, fallback


@pytest.fixture(autouse=True)
def no_unexpected_fallback(monkeypatch):
    """A test that imports this fails if PyTorch's attention stands in for the kernels, unless it says so."""
    monkeypatch.setattr(fallback, "_reported", set())
    monkeypatch.delenv("PTXWHEEL_FALLBACK", raising=False)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield


@contextlib.contextmanager
def falls_back(reason):
    """The block must give exactly one FallbackWarning, which mentions `reason`."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    (message,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert reason in message
