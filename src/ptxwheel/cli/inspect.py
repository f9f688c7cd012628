"""List the targets and modules of installed kernels or of a wheel, or print a module's PTX."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

from ptxwheel.bundle import Bundle, ModuleInfo, read_wheel
from ptxwheel.cli import options
from ptxwheel.cli.report import Report, counted, format_size, oldest_driver, table
from ptxwheel.devices.programs import ModuleSource
from ptxwheel.errors import ArgumentError, KernelNotFoundError, TargetError
from ptxwheel.loader.discovery import find_bundle, installed_bundles
from ptxwheel.targets import VULKAN, Target, format_version, parse_target

_DETAILS = "constants, signature"
_UNMEASURED = "not measured"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "subject", nargs="?", metavar="KERNEL|WHEEL", help="a kernel's name or a wheel's path (default: all)"
    )
    options.add_package(parser)
    parser.add_argument("--kernel", help="one kernel of a wheel that has several")
    parser.add_argument("--target", help="list this target's modules and functions, such as 9.0a")
    parser.add_argument("--ptx", metavar="MODULE", help="print this module's PTX, ready to assemble")
    options.add_set(parser, "a JIT-time constant for --ptx")


def run(arguments: argparse.Namespace) -> Report:
    bundles = _bundles(arguments)
    try:
        target = None if arguments.target is None else parse_target(arguments.target)
    except TargetError as error:
        raise ArgumentError(f"--target: {error}") from None
    if arguments.ptx is not None:
        return _dump(bundles, target, arguments.ptx, arguments.set)
    if arguments.set:
        raise ArgumentError("--set goes with --ptx.")
    if target is not None:
        # Where none has the target, the first one's error lists those that it has.
        bundles = [bundle for bundle in bundles if target in _targets(bundle)] or bundles
    kernels = [_describe(bundle, (target,) if target else _targets(bundle)) for bundle in bundles]
    text = "\n\n".join(map(_render, kernels))
    if any(len(kernel["targets"]) > 1 for kernel in kernels):
        text += "\n\nAdd --target to list a target's modules."
    return Report({"kernels": kernels}, text)


def _targets(bundle: Bundle) -> tuple[Target, ...]:
    return tuple(sorted({*bundle.targets, *bundle.addon_targets}))


def _bundles(arguments: argparse.Namespace) -> list[Bundle]:
    subject = arguments.subject
    if subject and not (subject.endswith(".whl") or os.sep in subject):
        return [find_bundle(subject, arguments.package)]
    bundles = [
        bundle
        for bundle in (read_wheel(subject) if subject else installed_bundles())
        if arguments.kernel in (None, bundle.kernel)
        and arguments.package in (None, bundle.package, bundle.distribution)
    ]
    if not bundles:
        which = "such " if arguments.kernel or arguments.package else ""
        raise KernelNotFoundError(f"{subject or 'This environment'} has no {which}kernel.")
    return bundles


def _dump(bundles: list[Bundle], target: Target | None, module: str, assignments: list[str]) -> Report:
    if len(bundles) > 1:
        raise ArgumentError(f"--ptx needs one --kernel of: {', '.join(each.kernel for each in bundles)}.")
    (bundle,) = bundles
    if target is None:
        having = [each for each in _targets(bundle) if module in bundle.modules(each)]
        target = (having or bundle.targets)[-1]
    constants, *others = options.combinations(assignments)
    if others:
        raise ArgumentError("--ptx takes one value for each constant.")
    ptx = ModuleSource(bundle, target, bundle.info(target, module), constants).text()
    data = {"kernel": bundle.kernel, "target": str(target), "module": module, "ptx": ptx}
    return Report(data, ptx.removesuffix("\n"))


def _describe_module(info: ModuleInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "ptx_bytes": info.ptx_bytes,
        "ptx_version": format_version(info.ptx_version),
        "whole_program": info.whole_program,
        "constants": {name: constant._asdict() for name, constant in info.constants.items()},
        "exports": dict(info.exports),
        "measured_on": info.measured_on,
        "functions": [
            {
                "name": name,
                "signature": function.declaration(name),
                "parameters": [each._asdict() for each in function.source_parameters],
                "registers": function.registers,
                "spill_bytes": function.spill_bytes,
                "shared_bytes": function.shared_bytes,
            }
            for name, function in info.functions.items()
        ],
    }


def _describe_shader(info: ModuleInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "spirv_bytes": info.ptx_bytes,
        "spirv_version": format_version(info.ptx_version),
        "capabilities": list(info.capabilities),
        "constants": {name: constant._asdict() for name, constant in info.constants.items()},
        "functions": [
            {
                "name": name,
                "signature": function.declaration(name),
                "parameters": [each._asdict() for each in function.source_parameters],
                "workgroup": list(function.workgroup),
                "shared_bytes": function.shared_bytes,
            }
            for name, function in info.functions.items()
        ],
    }


def _describe_target(bundle: Bundle, target: Target) -> dict[str, Any]:
    modules = bundle.modules(target).values()
    if target == VULKAN:
        return {
            "target": str(target),
            "format": target.format,
            "modules": list(map(_describe_shader, modules)),
        }
    return {
        "target": str(target),
        "format": target.format,
        "addon": target not in bundle.targets,
        "oldest_assembler": format_version(bundle.oldest_cuda(target)),
        "oldest_driver": oldest_driver(bundle.oldest_cuda(target)),
        "modules": list(map(_describe_module, modules)),
    }


def _describe(bundle: Bundle, targets: tuple[Target, ...]) -> dict[str, Any]:
    return {
        "kernel": bundle.kernel,
        "package": bundle.package,
        "distribution": bundle.distribution,
        "release": bundle.release,
        "path": bundle.path,
        "bytes": bundle.size,
        "targets": [_describe_target(bundle, target) for target in targets],
    }


def _target_row(target: dict[str, Any]) -> tuple[object, ...]:
    functions = [function for module in target["modules"] for function in module["functions"]]
    driver = target["oldest_driver"]
    is_measured = all(function["registers"] is not None for function in functions)
    return (
        target["target"] + " (add-on)" * target["addon"],
        len(target["modules"]),
        format_size(sum(module["ptx_bytes"] for module in target["modules"])),
        max((function["registers"] for function in functions), default=0) if is_measured else _UNMEASURED,
        sum(function["spill_bytes"] > 0 for function in functions) if is_measured else _UNMEASURED,
        f"{driver['branch'] or '?'} (CUDA {driver['cuda']})",
    )


def _defaults(module: dict[str, Any]) -> list[str]:
    return [f"{name}={each['default']}" for name, each in module["constants"].items() if each["used"]]


def _module_rows(module: dict[str, Any]) -> list[tuple[object, ...]]:
    notes = _defaults(module)
    if module["whole_program"]:
        notes.insert(0, "whole-program")
    measured_on = module["measured_on"] or _UNMEASURED
    heading = (module["name"], format_size(module["ptx_bytes"]), "", "", "", measured_on)
    return [(*heading, " ".join(notes))] + [
        (
            f"  {each['name']}",
            "",
            *(
                "-" if each[key] is None else each[key]
                for key in ("registers", "spill_bytes", "shared_bytes")
            ),
            "",
            each["signature"],
        )
        for each in module["functions"]
    ]


def _shader_rows(module: dict[str, Any]) -> list[tuple[object, ...]]:
    return [(module["name"], format_size(module["spirv_bytes"]), "", "", " ".join(_defaults(module)))] + [
        (
            f"  {each['name']}",
            "",
            "x".join(map(str, each["workgroup"])),
            each["shared_bytes"],
            each["signature"],
        )
        for each in module["functions"]
    ]


def _ptx_tables(targets: list[dict[str, Any]], with_modules: bool) -> Iterator[str]:
    header: tuple[str, ...] = (
        "target",
        "modules",
        "PTX",
        "most registers",
        "functions that spill",
        "oldest driver",
    )
    yield table(header, map(_target_row, targets))
    if with_modules:
        header = ("module", "PTX", "registers", "spill bytes", "static shared", "measured on", _DETAILS)
        yield table(header, (row for each in targets[0]["modules"] for row in _module_rows(each)))


def _shader_tables(target: dict[str, Any], with_modules: bool) -> Iterator[str]:
    modules = target["modules"]
    size = format_size(sum(module["spirv_bytes"] for module in modules))
    row = (target["target"], len(modules), size, f"Vulkan {format_version(VULKAN.capability)}")
    yield table(("target", "modules", "SPIR-V", "oldest driver"), [row])
    if with_modules:
        header = ("module", "SPIR-V", "workgroup", "shared bytes", _DETAILS)
        yield table(header, (row for each in modules for row in _shader_rows(each)))


def _render(kernel: dict[str, Any]) -> str:
    targets = kernel["targets"]
    ptx = [target for target in targets if target["format"] != VULKAN.format]
    tables = list(_ptx_tables(ptx, len(targets) == 1)) if ptx else []
    for target in targets:
        if target["format"] == VULKAN.format:
            tables += _shader_tables(target, len(targets) == 1)
    return (
        f"{kernel['kernel']}, from {kernel['distribution']} {kernel['release']}: "
        f"{format_size(kernel['bytes'])} packed, showing {counted(len(targets), 'target')}\n"
    ) + "\n\n".join(tables)
