import functools

import pytest

from ptxwheel import driver
from ptxwheel.errors import DriverError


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
