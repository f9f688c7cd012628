"""Whether there is a GPU, and whether it still works."""

import functools

from ptxwheel import driver
from ptxwheel.driver.api import call, cuda
from ptxwheel.driver.context import in_context
from ptxwheel.errors import DriverError


@functools.cache
def why_no_gpu():
    try:
        driver.device(0)
    except DriverError as error:
        return str(error).splitlines()[0]
    return None


def fault_on_gpu():
    """Waits for the test's kernels, so that a fault or a hang is not blamed on the next test."""
    try:
        in_context(0, call, cuda().cuCtxSynchronize)
    except DriverError as error:
        return str(error)
    return None
