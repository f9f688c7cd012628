"""Gives the self-test's child processes a GPU on the fake driver, which may be broken in a chosen way."""

import os
import signal
import sys
import time


def install(folder, fault):
    """Returns a folder for PYTHONPATH."""
    (folder / "sitecustomize.py").write_text(f"import {__name__}\n{__name__}.enter({fault!r})")
    return folder


def enter(fault):
    sys.modules["ml_dtypes"] = sys.modules["torch"] = None  # a GPU needs neither
    if "ptxwheel.selftest.child" not in sys.orig_argv:
        return
    from ptxwheel.cpu.library import core
    from tests.support.fake_driver import inside
    from tests.support.fake_gpu import run_launches

    core()  # before the child empties its cache
    has_cache = any(name.startswith("cached") for name in os.listdir(os.path.dirname(sys.orig_argv[-1])))
    if fault == "crash":
        inside.watch_launches(lambda launch: os.kill(os.getpid(), signal.SIGKILL))
    elif fault == "hang":
        inside.watch_launches(lambda launch: time.sleep(600))
    elif fault == "illegal access":
        inside.watch_launches(lambda launch: os.environ.update(FAKE_CUDA_FAIL="cuMemcpyDtoH=700"))
    elif not (fault == "idle" or (fault == "idle from the cache" and has_cache)):
        run_launches()
