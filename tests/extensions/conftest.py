import os

import pytest

from tests.support.extensions import scenarios_site
from tests.support.fixtures import build_cache, plain_environment, root_logger_kept, sample  # noqa: F401


@pytest.fixture
def scenarios(monkeypatch):
    """Puts the extension scenarios._C on the path, here and in child processes."""
    site = scenarios_site()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
