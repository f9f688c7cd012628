"""Check each family of attention kernels against float64, on the GPU or else the CPU device."""

import argparse
import importlib.util
import platform
from importlib import metadata
from typing import Any

import ptxwheel
from ptxwheel import environment
from ptxwheel.cli import options
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, counted, table
from ptxwheel.devices import CPU
from ptxwheel.devices.opening import open_device
from ptxwheel.errors import ArgumentError, NoDeviceError, TargetError, UnsupportedError
from ptxwheel.hardware import is_vulkan
from ptxwheel.loader.kernel import Kernel, load_kernel
from ptxwheel.progress import Progress
from ptxwheel.selftest import FAMILIES, families_for
from ptxwheel.selftest.supervisor import GOOD_OUTCOMES, check_family
from ptxwheel.targets import Target, format_version

_RUNS_EVERY_FAMILY = Target(9, 0)
_PACKAGE_PREFIXES = ("cuda-bindings", "numpy", "nvidia-cuda-nvcc", "nvidia-nvjitlink")
_SHOWN_LOG_LINES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "families", nargs="*", metavar="FAMILY", help=f"{', '.join(FAMILIES)}; by default all"
    )
    parser.add_argument(
        "--device",
        type=options.device,
        help="a GPU's index, vulkan, vulkan:N or cpu; by default a GPU if there is one",
    )
    parser.add_argument("--arch", help="use the CPU device, acting as this compute capability (default: 9.0)")
    parser.add_argument("--quick", action="store_true", help="one call for each family and type")
    options.add_timeout(parser, "for each process")


def run(arguments: argparse.Namespace) -> Report:
    _check_arguments(arguments)
    kernel, no_gpu = _place(arguments.device, arguments.arch)
    data = {**_describe_software(), "device": _describe_device(kernel, no_gpu)}
    chosen = list(dict.fromkeys(arguments.families or families_for(kernel.arch)))
    progress, families = Progress(len(chosen), quiet=arguments.json), []
    with kernel.compute_device.prepared():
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
    options.check_timeout(arguments.timeout)
    if arguments.arch is not None and arguments.device not in (None, CPU):
        raise ArgumentError(
            "--arch is for the CPU device. To try another target on a GPU, set PTXWHEEL_TARGET."
        )
    environment.ASSEMBLER.read()  # a misspelt name is the user's mistake, and not a failure of every family
    if not importlib.util.find_spec("numpy"):
        raise UnsupportedError(
            "selftest needs NumPy: install ptxwheel[cu12], ptxwheel[cu13] or ptxwheel[cpu]."
        )


def _place(device: int | str | None, arch: str | None) -> tuple[Kernel, str | None]:
    """The kernel on the device to test, and why there is no GPU if that is the reason for the CPU device."""
    no_gpu = None
    if device is None and arch is None and not environment.DEVICE.read():
        try:
            open_device()
        except NoDeviceError as error:
            try:
                device = open_device("vulkan").id
            except NoDeviceError:
                device, no_gpu = CPU, str(error).splitlines()[0].rstrip(".")
    named = CPU if arch is not None else device
    try:
        opened = open_device(named, arch, usual_arch=_RUNS_EVERY_FAMILY)
    except TargetError as error:
        raise ArgumentError(f"--arch: {error}" if arch is not None else str(error)) from None
    return load_kernel("fattn", package="ptxwheel", **opened.arguments()), no_gpu


def _describe_software() -> dict[str, Any]:
    installed = ((each.metadata["Name"] or "", each) for each in metadata.distributions())
    return {
        "ptxwheel": ptxwheel.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": {name: each.version for name, each in installed if name.startswith(_PACKAGE_PREFIXES)},
        "environment": {
            k: v for k, v in sorted(environment.everything().items()) if k.startswith(("PTXWHEEL_", "CUDA_"))
        },
    }


def _describe_device(kernel: Kernel, no_gpu: str | None) -> dict[str, Any]:
    version = kernel.compute_device.driver_version()
    return {
        "id": kernel.device,
        "name": kernel.properties.name,
        "arch": str(kernel.arch),
        "target": kernel.target,
        "driver": version and format_version(version),
        "no_gpu": no_gpu,
    }


def render(data: dict[str, Any], verbose: bool) -> str:
    families = data["families"]
    header = ("family", "result", "target", "checks", "error / allowed", "first load", "cached load")
    sections = [_heading(data), table(header, map(_row, families))]
    if verbose:
        rows = [
            (family["family"], load["module"], load["origin"], load["assembler"], _total_time([load]))
            for family in families
            for load in family["first_loads"] + family["cached_loads"]
        ]
        sections.append(table(("family", "module", "origin", "assembler", "load"), rows))
    sections += filter(None, map(_remarks, families))
    return "\n\n".join([*sections, _verdict(data)])


def _heading(data: dict[str, Any]) -> str:
    device = data["device"]
    lines = [f"ptxwheel {data['ptxwheel']}, Python {data['python']}, {data['platform']}"]
    if is_vulkan(device["id"]):
        return "\n".join([*lines, f"{device['id']}: {device['name']}, Vulkan {device['driver']}"])
    if device["driver"]:
        capability = f"compute capability {device['arch']}, driver for CUDA {device['driver']}"
        return "\n".join([*lines, f"GPU {device['id']}: {device['name']}, {capability}"])
    if device["no_gpu"]:
        lines.append(f"There is no GPU: {device['no_gpu']}.")
    lines.append(
        f"On the CPU device, acting as {device['arch']}. It runs the wheel's PTX, but it is not hardware."
    )
    return "\n".join(lines)


def _row(family: dict[str, Any]) -> tuple[str, ...]:
    ran = [check for check in family["checks"] if check["outcome"] != "skipped"]
    shares = [check["error_share"] for check in ran if check["outcome"] == "passed"]
    return (
        family["family"],
        family["outcome"] if family["outcome"] in GOOD_OUTCOMES else family["outcome"].upper(),
        ", ".join(dict.fromkeys(check["target"] for check in ran if "target" in check)) or "-",
        f"{len(shares)} of {len(ran)}" if ran else "-",
        f"{max(shares):.2f}" if family["outcome"] == "passed" else "-",
        _total_time(family["first_loads"]),
        _total_time(family["cached_loads"]),
    )


def _total_time(loads: list[dict[str, Any]]) -> str:
    return f"{1e3 * sum(load['seconds'] for load in loads):,.0f} ms" if loads else "-"


def _remarks(family: dict[str, Any]) -> str:
    """What failed or was skipped, and the end of the log where the message alone says little."""
    name, checks = family["family"], family["checks"]
    if family["outcome"] == "skipped":
        return f"{name} was skipped: {checks[0]['message']}."
    lines = []
    for check in checks:
        if check["outcome"] != "passed":
            cached = "from the cache" if family["from_cache"] and check["outcome"] != "skipped" else None
            subject = ", ".join(filter(None, (name, check["dtype"], check["name"], cached)))
            lines.append(f"{subject}: {check['outcome']}. {check['message']}")
    if family["outcome"] in ("crashed", "hung"):
        lines += [f"    {line}" for line in _excerpt(family["log"])]
    return "\n".join(lines)


def _excerpt(log: str) -> list[str]:
    """The innermost frames of the main thread's stack, which faulthandler prints last, or the log's end."""
    _, found, frames = log.rpartition("(most recent call first):\n")
    lines = frames.splitlines()
    return lines[:_SHOWN_LOG_LINES] if found else lines[-_SHOWN_LOG_LINES:]


def _verdict(data: dict[str, Any]) -> str:
    outcomes = [family["outcome"] for family in data["families"]]
    if failed := sum(outcome not in GOOD_OUTCOMES for outcome in outcomes):
        return (
            f"{counted(failed, 'family', 'families')} failed. `ptxwheel selftest --json` makes a bug report."
        )
    if not data["ok"]:
        return "Nothing was checked."
    device = data["device"]["id"]
    where = "the CPU device" if device == CPU else device if is_vulkan(device) else "the GPU"
    return f"{counted(outcomes.count('passed'), 'family', 'families')} passed on {where}."
