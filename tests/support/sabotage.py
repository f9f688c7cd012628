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


def install_for_tuning(folder):
    """TCGEN05_FAULT then names what befalls that kernel in any process. Returns a folder for PYTHONPATH."""
    (folder / "sitecustomize.py").write_text(f"import {__name__}\n{__name__}.enter_tuning()")
    return folder


def enter_tuning():
    from ptxwheel.fattn.tuning.bench import Bench
    from tests.support import fake_gpu

    fault, run, timed = os.environ.get("TCGEN05_FAULT"), fake_gpu.run_on_cpu, set()
    is_child = "ptxwheel.selftest.audition" in sys.orig_argv

    def run_or_fail(ptx, launch):
        if "tcgen05" not in ptx:
            return run(ptx, launch)
        if fault == "crash" or ("tune" in sys.orig_argv and not is_child):
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "illegal access":
            os.environ.update(FAKE_CUDA_FAIL="cuMemcpyDtoH=700")
        elif fault == "wrong polynomial":
            run(ptx.replace("0f3F31F32D", "0f3F300000"), launch)
        elif not (fault == "idle once warm" and timed):
            run(ptx, launch)

    def cost(bench, *_):
        """The fake driver has no clock worth reading."""
        if bench.fattn.plans[-1].tile.family != "tcgen05":
            return 20.0
        timed.add(True)
        return 30.0 if fault == "slow" else 10.0

    fake_gpu.run_on_cpu, Bench.cost = run_or_fail, cost
    fake_gpu.run_launches()
