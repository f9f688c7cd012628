"""Check each family of attention kernels against float64, on the GPU or else the CPU device."""

import argparse
import importlib.util
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import ptxwheel
from ptxwheel import driver
from ptxwheel.cache import Settings, health
from ptxwheel.cli.progress import Progress
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report
from ptxwheel.cli.selftest_text import render
from ptxwheel.devices import CPU, DeviceId
from ptxwheel.devices.default import cpu_arch, cpu_is_default
from ptxwheel.errors import ArgumentError, NoDeviceError, TargetError, UnsupportedError
from ptxwheel.loader.kernel import Kernel, load_kernel
from ptxwheel.loader.loading import forced_assembler
from ptxwheel.selftest import FAMILIES
from ptxwheel.selftest.supervisor import GOOD_OUTCOMES, check_family
from ptxwheel.targets import Target, format_version

_RUNS_EVERY_FAMILY = Target(9, 0)
_PACKAGE_PREFIXES = ("cuda-bindings", "numpy", "nvidia-cuda-nvcc", "nvidia-nvjitlink")
_MOST_SECONDS = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"{', '.join(FAMILIES)}; by default all"
    )
    parser.add_argument("--device", help="a GPU's index, or cpu; by default the GPU if there is one")
    parser.add_argument("--arch", help="use the CPU device, acting as this compute capability (default: 9.0)")
    parser.add_argument("--quick", action="store_true", help="one call for each family and type")
    parser.add_argument(
        "--timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="for each process (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> Report:
    _check_arguments(arguments)
    kernel, no_gpu = _place(arguments.device, arguments.arch)
    data = {**_describe_software(), "device": _describe_device(kernel, no_gpu)}
    chosen = list(dict.fromkeys(arguments.families or FAMILIES))
    progress, families = Progress(len(chosen), quiet=arguments.json), []
    with _core_compiled(kernel.device):
        try:
            for done, family in enumerate(chosen):
                progress.show(done, family.ljust(max(map(len, chosen))))
                limits = {"quick": arguments.quick, "seconds": arguments.timeout}
                families.append(check_family(family, kernel.device, str(kernel.arch), **limits))
        finally:
            progress.close()
    outcomes = {family["outcome"] for family in families}
    ok = "passed" in outcomes and outcomes <= set(GOOD_OUTCOMES)
    data = {"ok": ok, **data, "families": families}
    return Report(data, render(data, arguments.verbose), SUCCEEDED if ok else FAILED)


def _check_arguments(arguments: argparse.Namespace) -> None:
    if unknown := [name for name in arguments.families if name not in FAMILIES]:
        raise ArgumentError(f"There is no family {unknown[0]!r}. Choose from: {', '.join(FAMILIES)}.")
    if not 0 < arguments.timeout <= _MOST_SECONDS:
        raise ArgumentError(f"--timeout must be more than 0 and at most {_MOST_SECONDS} seconds.")
    if arguments.arch is not None and arguments.device not in (None, CPU):
        raise ArgumentError(
            "--arch is for the CPU device. To try another target on a GPU, set PTXWHEEL_TARGET."
        )
    forced_assembler()  # a misspelt name is the user's mistake, and not a failure of every family
    if not importlib.util.find_spec("numpy"):
        raise UnsupportedError(
            "selftest needs NumPy: install ptxwheel[cu12], ptxwheel[cu13] or ptxwheel[cpu]."
        )


def _place(device: str | None, arch: str | None) -> tuple[Kernel, str | None]:
    """The kernel on the device to test, and why there is no GPU if that is the reason for the CPU device."""
    no_gpu = None
    if device is None and arch is None and not cpu_is_default():
        try:
            driver.device(driver.current_device())
        except NoDeviceError as error:
            if os.environ.get("PTXWHEEL_DEVICE", "").strip():  # it asks for a GPU
                raise
            no_gpu = str(error).splitlines()[0].rstrip(".")
        else:
            device = "cuda"
    if device not in (None, CPU):
        return load_kernel(
            "fattn", package="ptxwheel", device=int(device) if device.isdecimal() else device
        ), None
    try:
        acting_as = cpu_arch(arch, _RUNS_EVERY_FAMILY)
    except TargetError as error:
        raise ArgumentError(f"--arch: {error}" if arch is not None else str(error)) from None
    return load_kernel("fattn", package="ptxwheel", device=CPU, arch=str(acting_as)), no_gpu


def _describe_software() -> dict[str, Any]:
    installed = ((each.metadata["Name"] or "", each) for each in metadata.distributions())
    return {
        "ptxwheel": ptxwheel.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": {name: each.version for name, each in installed if name.startswith(_PACKAGE_PREFIXES)},
        "environment": {k: v for k, v in sorted(os.environ.items()) if k.startswith(("PTXWHEEL_", "CUDA_"))},
    }


def _describe_device(kernel: Kernel, no_gpu: str | None) -> dict[str, Any]:
    return {
        "id": kernel.device,
        "name": kernel.properties.name,
        "arch": str(kernel.arch),
        "target": kernel.target,
        "driver": None if kernel.device == CPU else format_version(driver.version()),
        "no_gpu": no_gpu,
    }


@contextmanager
def _core_compiled(device: DeviceId) -> Iterator[None]:
    """Compile the CPU device's core outside the time limit, into a cache where the children find it."""
    if device != CPU:
        yield
        return
    from ptxwheel.cpu.library import core

    root, before = Settings.from_environment().root, os.environ.get("PTXWHEEL_CACHE_DIR", "")
    with tempfile.TemporaryDirectory(prefix="ptxwheel-core-") as spare:
        if root is None or health.write_fault(root):
            os.environ["PTXWHEEL_CACHE_DIR"] = spare
        try:
            if sys.stderr.isatty():
                print("Loading the CPU device. Its first use compiles it.", file=sys.stderr)
            core()
            yield
        finally:
            if os.environ.get("PTXWHEEL_CACHE_DIR") == spare:
                os.environ["PTXWHEEL_CACHE_DIR"] = before
