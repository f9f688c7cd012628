"""Assemble a kernel's modules into the cache ahead of time. With --arch it needs no GPU."""

import argparse
import contextlib
import time
from typing import Any

from ptxwheel.cache import Settings
from ptxwheel.cli import options
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, counted
from ptxwheel.devices.opening import default_devices, open_device
from ptxwheel.errors import ArgumentError, NoDeviceError
from ptxwheel.loader.discovery import find_bundle
from ptxwheel.loader.kernel import Kernel, Request, load_kernel
from ptxwheel.progress import Progress

_REDRAW_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        action="extend",
        default=[],
        metavar="KERNEL [MODULE]",
        help="the kernel, then any of its modules (default: the kernel's own choice)",
    )
    options.add_package(parser)
    options.add_arch(parser, "warm for these in place of this machine's GPUs", positional="names")
    parser.add_argument(
        "--device", type=options.device, help="warm for this device alone: an index, vulkan or vulkan:N"
    )
    options.add_set(parser, "an option of the kernel, or a constant; repeat a name to warm each value")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def run(arguments: argparse.Namespace) -> Report:
    if not arguments.names:
        raise ArgumentError("warm needs the name of a KERNEL. `ptxwheel inspect` lists the installed ones.")
    arguments.kernel, *arguments.modules = arguments.names
    started = time.monotonic()
    plans = [(kernel, _requests(kernel, arguments)) for kernel in _kernels(arguments)]
    progress = Progress(sum(len(requests) for _, requests in plans), quiet=arguments.quiet)
    results: list[dict[str, Any]] = []
    with contextlib.closing(progress):
        for kernel, requests in plans:
            results += _warm(kernel, requests, progress, len(results))
    # Asked last, since a later module may have pushed an earlier one out of a small cache.
    work = [(kernel, request) for kernel, requests in plans for request in requests]
    for result, (kernel, (name, constants)) in zip(results, work, strict=True):
        result["cached"] = kernel.is_cached(name, **constants)
    root = Settings.from_environment().root
    data = {
        "kernel": arguments.kernel,
        "cache": root and str(root),
        "seconds": round(time.monotonic() - started, 3),
        "modules": results,
    }
    is_warm = all(result["cached"] or result["origin"] == "driver" for result in results)
    return Report(data, _render(data), SUCCEEDED if is_warm else FAILED)


def _kernels(arguments: argparse.Namespace) -> list[Kernel]:
    name, package = arguments.kernel, arguments.package
    bundle = find_bundle(name, package)
    if arguments.arch:
        archs = options.architectures(arguments.arch, bundle.targets)
        return [load_kernel(name, package=package, arch=arch, device=arguments.device) for arch in archs]
    try:
        devices = default_devices() if arguments.device is None else [open_device(arguments.device)]
    except NoDeviceError as error:
        hint = f"To warm with no GPU, name an architecture: ptxwheel warm {name} --arch 9.0"
        raise NoDeviceError(f"{str(error).splitlines()[0]}\n{hint}", error.name) from None
    first_of_arch = {each.arch: each for each in reversed(devices)}.values()
    return [
        load_kernel(name, package=package, device=each.place) for each in devices if each in first_of_arch
    ]


def _requests(kernel: Kernel, arguments: argparse.Namespace) -> list[Request]:
    requests: list[Request] = []
    for chosen in options.combinations(arguments.set):
        try:
            wanted = list(kernel.modules_for(*arguments.modules, **chosen))
        except TypeError as error:  # an interface's `modules_for` names its options in its signature
            raise ArgumentError(f"--set does not suit kernel {kernel.name!r}: {error}") from None
        for name, constants in wanted:
            if (request := (name, kernel.info(name).resolve(constants))) not in requests:
                requests.append(request)
    return requests


def _warm(kernel: Kernel, requests: list[Request], progress: Progress, done: int) -> list[dict[str, Any]]:
    warming = kernel.assemble(requests, background=True)
    outcomes = None
    try:
        while outcomes is None:
            with contextlib.suppress(TimeoutError):
                outcomes = warming.outcomes(_REDRAW_SECONDS)
            progress.show(done + warming.finished, kernel.arch.machine_name)
    finally:
        warming.cancel()
    return [
        {
            "arch": str(kernel.arch),
            "target": kernel.target,
            "module": name,
            "constants": constants,
            "origin": None if isinstance(outcome, Exception) else outcome.origin,
            "error": str(outcome) if isinstance(outcome, Exception) else None,
        }
        for (name, constants), outcome in zip(requests, outcomes, strict=True)
    ]


def _render(data: dict[str, Any]) -> str:
    results = data["modules"]
    origins = [result["origin"] for result in results]
    lines = [
        f"{data['kernel']}: {counted(origins.count('jit'), 'module')} assembled, "
        f"{origins.count('cache')} already cached, in {data['seconds']:.1f} s. Cache: {data['cache']}"
    ]
    if by_driver := origins.count("driver"):
        lines.append(
            f"{counted(by_driver, 'module')} went to the driver as PTX, and only its own cache keeps them. "
            "With a ptxas (`pip install nvidia-cuda-nvcc-cu12`) they are cached here too."
        )
    if lost := sum(result["origin"] in ("jit", "cache") and not result["cached"] for result in results):
        lines.append(
            f"{counted(lost, 'module')} did not stay in the cache: it is unwritable or too small. "
            "Check PTXWHEEL_CACHE_DIR and PTXWHEEL_CACHE_SIZE."
        )
    if failed := [f"{each['module']} for {each['arch']}" for each in results if each["error"]]:
        lines.append(f"Failed: {', '.join(failed)}.")
    return "\n".join(lines)
