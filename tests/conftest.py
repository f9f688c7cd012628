import functools
import os

import pytest

from ptxwheel import driver
from ptxwheel.errors import DriverError
from tests.shared_core import share_core

# The tests already use every core, and their matrices are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@functools.cache
def _why_no_gpu():
    try:
        driver.device(0)
    except DriverError as error:
        return str(error).splitlines()[0]
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Raised from this one place, so that the summary has one line for them all.
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")
    if not item.get_closest_marker("gpu"):
        share_core()
