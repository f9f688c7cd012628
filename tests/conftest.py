import functools
import os

import pytest

from ptxwheel import driver
from ptxwheel.errors import DriverError

# The tests already use every core, and their matrices are small.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@functools.cache
def _why_no_gpu():
    try:
        driver.device(0)
    except DriverError as error:
        return str(error).splitlines()[0]
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
            item.add_marker(pytest.mark.skip(f"needs a GPU: {reason}"))
