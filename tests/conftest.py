import os

import pytest

from tests.support.gpu_session import why_no_gpu
from tests.support.shared_core import share_core

# The tests already use every core, and their matrices are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

pytest_plugins = ["tests.support.gpu_session", "tests.support.on_vulkan", "tests.support.untested"]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Raised from this one place, so that the summary has one line for them all.
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")
    if not item.get_closest_marker("gpu"):
        share_core()
