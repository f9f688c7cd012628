"""Check the driver, GPUs, assemblers and cache, and give a remedy for each problem."""

import argparse
from typing import Any

from ptxwheel.cli import cache, options
from ptxwheel.cli.checkup import Checkup
from ptxwheel.cli.report import FAILED, SUCCEEDED, Report, counted, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arch(parser, "check assembling for these too, and accept that there is no GPU")


def run(arguments: argparse.Namespace) -> Report:
    data = Checkup(arguments.arch).run()
    sections = [_setup(data), *_devices(data["devices"]), cache.render(data["cache"]), _problems(data)]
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


def _problems(data: dict[str, Any]) -> str:
    problems = data["problems"]
    lines = [f"{counted(len(problems), 'problem')}:" if problems else "No problems."]
    for problem in problems:
        lines.append(f"  {problem['severity']}: {problem['message']}")
        if problem["remedy"]:
            lines.append(f"    {problem['remedy']}")
    return "\n".join(lines)
