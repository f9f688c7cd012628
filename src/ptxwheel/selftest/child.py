"""The process that runs one family's checks. Its arguments are the job, as JSON, and a file for events."""

import itertools
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from ptxwheel import environment
from ptxwheel.devices.opening import device_at
from ptxwheel.errors import AssemblyError, UnsupportedError
from ptxwheel.fattn import FlashAttention
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.loader.kernel import Request
from ptxwheel.loader.warming import Warming
from ptxwheel.selftest.checks import checks_of
from ptxwheel.selftest.reference import TYPES, WrongResultError
from ptxwheel.selftest.supervisor import Job, append_event
from ptxwheel.selftest.trial import Check, Trial, run_check
from ptxwheel.supervision import stop_after
from ptxwheel.targets import VULKAN, parse_target


class _LoadRecorder(logging.Handler):
    def __init__(self, events: Path) -> None:
        super().__init__()
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)
        if module := vars(record).get("kernel_module"):
            fields = {name: vars(record)[name] for name in ("origin", "assembler", "seconds")}
            append_event(self._events, "load", module=module, **fields)


class _OnDemand(FlashAttention):
    """Loads nothing ahead of time, so that the first and the cached process load the same modules."""

    def assemble(
        self, requests: Iterable[Request], background: bool = False, *, expected: Iterable[Request] = ()
    ) -> Warming:
        return super().assemble(requests, background)


def _kernels(job: Job) -> list[FlashAttention]:
    """The device's own target, then the older ones that it can run, for the families that the first lacks."""
    bundle, arch, forced = find_bundle("fattn", "ptxwheel"), parse_target(job.arch), environment.TARGET.read()
    own = bundle.choose_target(arch, forced)
    others = [] if forced else [each for each in bundle.targets if each != own and each.runs_on(arch)]
    return [_OnDemand(bundle, arch, job.device, each) for each in (own, *sorted(others, reverse=True))]


def _choose(kernels: list[FlashAttention], check: Check, dtype: str) -> FlashAttention:
    kernels[0].compute_device.array(
        bytes(2), (1,), dtype
    )  # raises UnsupportedError if its arrays lack the type
    for kernel in kernels:
        if check.suits(kernel, dtype):
            return kernel
    if kernels[0].arch == VULKAN:
        raise UnsupportedError("this device has no such tile")
    where = (
        f"target {kernels[0].target}"
        if environment.TARGET.read()
        else f"compute capability {kernels[0].arch}"
    )
    raise UnsupportedError(f"the wheel has no such module for {where}")


def _run(kernel: FlashAttention, check: Check, dtype: str) -> dict[str, object]:
    kernel.planner = kernel.planner.trusting()
    try:
        share = run_check(check, Trial(kernel, dtype))
    except WrongResultError as error:
        return {"outcome": "wrong", "message": str(error)}
    except Exception as error:
        if isinstance(error, AssemblyError) and check.family == "tcgen05":  # it needs CUDA 12.9
            return {"outcome": "skipped", "message": str(error)}
        traceback.print_exc()
        return {"outcome": "error", "message": f"{type(error).__name__}: {error}"}
    return {"outcome": "passed", "error_share": share}


def main(job: Job, events: Path) -> None:
    stop_after(job.seconds)
    with device_at(job.device, parse_target(job.arch)).prepared():
        pass  # from the user's cache, since with an empty one the work would be done again
    environment.CACHE_DIR.set(os.path.join(job.cache, "ptxwheel"))
    environment.CACHE_PATH.set("")
    environment.CACHE_SIZE.set("")
    environment.CUDA_CACHE_PATH.set(os.path.join(job.cache, "driver"))
    log = logging.getLogger("ptxwheel")
    log.setLevel(logging.INFO)
    log.addHandler(_LoadRecorder(events))

    kernels = _kernels(job)
    checks = checks_of(job.family, kernels[0].arch)
    for check, dtype in itertools.product(checks[: 1 if job.quick else None], TYPES):
        if check.family == "matrix" and dtype != "float16":
            continue
        subject = {"name": check.name, "dtype": dtype}
        try:
            if job.family == "backward":
                kernels[0].planner.require_backward()
            kernel = _choose(kernels, check, dtype)
        except UnsupportedError as error:
            append_event(events, "check", **subject, outcome="skipped", message=str(error))
            continue
        append_event(events, "start", **subject, target=kernel.target)
        result = _run(kernel, check, dtype)
        append_event(events, "check", **subject, target=kernel.target, **result)
        if result["outcome"] == "error":
            break  # after a fault, a GPU refuses every later call of the process
    append_event(events, "end")


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]))
