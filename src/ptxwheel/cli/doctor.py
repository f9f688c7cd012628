"""Check the drivers, GPUs, assemblers and cache, and give a remedy for each problem."""

import argparse
import platform
from importlib import metadata
from typing import Any

import ptxwheel
from ptxwheel import environment
from ptxwheel.bundle import Bundle
from ptxwheel.cache import Settings, health
from ptxwheel.cli import cache, options
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, counted, table
from ptxwheel.devices.opening import diagnose
from ptxwheel.errors import Error
from ptxwheel.loader.discovery import find_bundle, installed_kernels
from ptxwheel.targets import Target

_PACKAGES = ("cuda-bindings", "torch", "triton")
_VARIABLE_PREFIXES = (
    "PTXWHEEL_",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DISABLE_",
    "CUDA_FORCE_",
    "CUDA_CACHE_",
    "VK_",
)


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


class _Checkup:
    """An "error" stops kernels from loading or running. A "warning" only costs time."""

    def __init__(self, arch_words: list[str] | None) -> None:
        self._arch_words = arch_words
        self._problems: list[dict[str, str]] = []

    def run(self) -> dict[str, Any]:
        forced = self._forced_target()
        bundles = self._bundles()
        shipped = {target for bundle in bundles for target in bundle.targets}
        archs = options.architectures(self._arch_words or [], shipped)
        devices = diagnose(archs, bundles, self._note, forced)
        data = {
            "ptxwheel": ptxwheel.__version__,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "packages": {name: _version_of(name) for name in _PACKAGES},
            "environment": {
                k: v for k, v in sorted(environment.everything().items()) if k.startswith(_VARIABLE_PREFIXES)
            },
            "driver": devices["driver"],
            "kernels": [
                {
                    "kernel": bundle.kernel,
                    "distribution": bundle.distribution,
                    "release": bundle.release,
                    "targets": [str(target) for target in bundle.targets],
                }
                for bundle in bundles
            ],
            "devices": devices["devices"],
            "vulkan": devices["vulkan"],
            "cache": self._cache(),
            "problems": self._problems,
        }
        return {"ok": not any(problem["severity"] == "error" for problem in self._problems), **data}

    def _note(self, severity: str, message: object, remedy: str = "") -> None:
        problem = {"severity": severity, "message": str(message), "remedy": remedy}
        if problem not in self._problems:
            self._problems.append(problem)

    def _forced_target(self) -> Target | None:
        try:
            return environment.TARGET.read()
        except Error as error:
            self._note("error", error)
            return None

    def _bundles(self) -> list[Bundle]:
        bundles = []
        for kernel in installed_kernels():
            try:
                bundles.append(find_bundle(kernel.name, kernel.package))
            except Error as error:
                self._note("error", error)
        return bundles

    def _cache(self) -> dict[str, Any]:
        settings = Settings.from_environment()
        for problem in settings.problems:
            self._note("warning", problem)
        writable = lockable = False
        if root := settings.root:
            remedy = "Set PTXWHEEL_CACHE_DIR to a writable folder of your own."
            if fault := health.write_fault(root):
                self._note("warning", f"The cache cannot be written: {fault}.", remedy)
            else:
                writable = True
                fault = health.lock_fault(root)
                lockable = not fault
                if fault:
                    message = f"The cache has no locks, so processes may repeat each other's work: {fault}."
                    self._note("warning", message, "Set PTXWHEEL_CACHE_DIR to a folder on a local disk.")
        for place in [*([root] if root and writable else []), *settings.layers]:
            if fault := health.read_fault(place):
                remedy = "Its files must belong to you or root, be readable, and be writable by nobody else."
                self._note("warning", f"The cache at {place} is not all usable: {fault}.", remedy)
        return {**cache.describe(settings), "writable": writable, "lockable": lockable}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arch(parser, "check assembling for these too, and accept that there is no GPU")


def run(arguments: argparse.Namespace) -> Report:
    data = _Checkup(arguments.arch).run()
    sections = [
        _setup(data),
        *_devices(data["devices"]),
        _vulkan(data["vulkan"]),
        cache.render(data["cache"]),
        _problems(data),
    ]
    return Report(data, "\n\n".join(sections), SUCCEEDED if data["ok"] else FAILED)


def _setup(data: dict[str, Any]) -> str:
    packages = (f"{name} {version or 'absent'}" for name, version in data["packages"].items())
    return "\n".join(
        [
            f"ptxwheel {data['ptxwheel']}, Python {data['python']}, {data['platform']}",
            f"Packages: {', '.join(packages)}",
            f"Driver: for CUDA {data['driver']}" if data["driver"] else "Driver: none",
            *(f"Set: {name}={value}" for name, value in data["environment"].items()),
            *(
                f"Kernel {each['kernel']} ({each['distribution']} {each['release']}): "
                f"targets {', '.join(each['targets'])}"
                for each in data["kernels"]
            ),
        ]
    )


def _state(trial: dict[str, Any]) -> str:
    if trial["usable"]:
        return "usable; the test launch passed" if trial["launch"] else "usable"
    return " ".join(f"not usable: {trial['reason']}. {trial['remedy']}".split())


def _findings(device: dict[str, Any]) -> str:
    lines = []
    for trial in device["assemblers"]:
        release = f" (CUDA {trial['cuda']})" if trial["cuda"] else ""
        lines.append(f"  {trial['label']}{release}: {_state(trial)}")
    rows = [
        (
            each["kernel"],
            each["target"] or "none",
            ", ".join(f"{count} by {name}" for name, count in each["modules_by_assembler"].items()),
        )
        for each in device["kernels"]
    ]
    return "\n".join([*lines, "", table(("kernel", "target", "modules"), rows)] if rows else lines)


def _devices(devices: list[dict[str, Any]]) -> list[str]:
    """GPUs with the same findings share a section."""
    titles: dict[str, list[str]] = {}
    for device in devices:
        name = "With no GPU" if device["index"] is None else f"GPU {device['index']}: {device['name']}"
        titles.setdefault(_findings(device), []).append(f"{name}, compute capability {device['arch']}")
    return ["\n".join([*names, findings]) for findings, names in titles.items()]


def _vulkan(vulkan: dict[str, Any]) -> str:
    lines = []
    for each in vulkan["devices"]:
        lines.append("{id}: {name}, {kind}, Vulkan {vulkan}, {driver}".format(**each).rstrip(", "))
        if each["reason"]:
            lines.append(f"  not usable: {each['reason']}")
            continue
        lines.append(
            f"  usable; {each['shared_bytes'] >> 10} KiB of shared memory; "
            f"subgroups of {' or '.join(map(str, each['subgroup_sizes']))}; "
            f"matrices: {', '.join(each['matrix_shapes']) or 'none'}; "
            f"host arrays are {'imported' if each['imports_host_memory'] else 'copied'}"
        )
        lines += [f"  {quirk}" for quirk in each["quirks"]]
    if vulkan["default"]:
        return "\n".join([*lines, f"With PTXWHEEL_DEVICE={vulkan['default']}, programs run on Vulkan."])
    return "\n".join(lines) or vulkan["reason"]


def _problems(data: dict[str, Any]) -> str:
    problems = data["problems"]
    lines = [f"{counted(len(problems), 'problem')}:" if problems else "No problems."]
    for problem in problems:
        lines.append(f"  {problem['severity']}: {problem['message']}")
        if problem["remedy"]:
            lines.append(f"    {problem['remedy']}")
    return "\n".join(lines)
