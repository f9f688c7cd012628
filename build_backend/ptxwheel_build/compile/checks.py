"""Has the assembler check a module's PTX, and describes the result for the manifest."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ptxwheel.bundle.manifest import Constant, FunctionInfo, ModuleInfo
from ptxwheel.bundle.outline import choices_of
from ptxwheel.targets import Target, Version
from ptxwheel_build.compile.modules import Made
from ptxwheel_build.compile.names import source_names, source_parameters
from ptxwheel_build.compile.ptxas import Assembly, PtxasCheck
from ptxwheel_build.config.kernel_spec import ModuleSpec
from ptxwheel_build.errors import BuildError


class Checked(NamedTuple):
    infos: dict[Target, ModuleInfo]
    warnings: list[str]


def check_against_spec(spec: ModuleSpec, made: Made, target: Target, spec_file: str) -> None:
    """Raises BuildError with the rest of a sentence about the module."""
    body = made.body
    for name, text in spec.instantiate.items():
        if body.instances.get(name) not in body.signatures:
            raise BuildError(f"instantiates {name} = {text!r}, which is no __global__ function with a body.")
        if body.instances[name] != name and name in body.signatures:
            raise BuildError(f"already has a kernel {name}. Give the entry of `instantiate` another name.")
    if not body.signatures:
        raise BuildError(
            f"has no kernel for target {target}. Add a __global__ function, list a template under "
            '`instantiate` (`{ k_float = "k<float>" }`), give the module `targets`, list a file of helpers '
            "in another module's `source`, or name it .cuh."
        )
    if undeclared := sorted(body.placeholders - spec.constants.keys()):
        raise BuildError(
            f"uses the constant {undeclared[0]}, which has no default. Add `{undeclared[0]} = false` or "
            f"another value under [constants] in {spec_file}."
        )


def used_constants(spec: ModuleSpec, made: Made) -> dict[str, Constant]:
    return {name: spec.constants[name] for name in sorted(made.body.placeholders)}


def check(
    spec: ModuleSpec, made: Made, targets: list[Target], ptxas: PtxasCheck, spill_report: bool
) -> Checked:
    """The quick check, and for the report a full assembly on the oldest target, which allows the least."""
    body, oldest = made.body, targets[0]
    used = used_constants(spec, made)
    defaults = {name: constant.default for name, constant in used.items()}
    all_on = {name: _switched_on(constant) for name, constant in used.items()}
    floors: dict[Target, Version] = ptxas.floors(targets, defaults)
    # The loader needs the registers of a kernel that trades them, to tell whether it would hang.
    is_measured = spill_report or body.needs_whole_program
    assemble = functools.partial(ptxas.assemble, floors[oldest], oldest, choices=choices_of(used))
    plain = busiest = assemble(defaults) if is_measured else Assembly({}, [])
    if spill_report and all_on != defaults:
        busiest = assemble(all_on)

    troubles, more_troubles = _troubles(plain), _troubles(busiest)
    warnings = [f"on {oldest}: {text}" for text in troubles] + [
        f"on {oldest} with every constant on: {text}" for text in more_troubles if text not in troubles
    ]
    info = ModuleInfo(
        name=spec.name,
        digest="",
        ptx_version=floors[oldest],
        whole_program=body.needs_whole_program,
        assembler_options=spec.options.assembler,
        constants={name: c._replace(used=name in used) for name, c in spec.constants.items()},
        exports=body.exports,
        functions=dict(_functions(made, plain)),
        measured_on=str(oldest) if is_measured else "",
        int64_type=made.int64_type,
    )
    return Checked({target: info._replace(ptx_version=floor) for target, floor in floors.items()}, warnings)


def _switched_on(constant: Constant) -> int:
    return constant.choices[-1] if constant.choices else constant.default or 1


def _troubles(assembly: Assembly) -> list[str]:
    names = source_names(assembly.usage)
    return assembly.warnings + [
        f"{names[symbol]} spills {usage.spill_bytes} bytes ({usage.registers} registers)"
        for symbol, usage in assembly.usage.items()
        if usage.spill_bytes
    ]


def _functions(made: Made, assembly: Assembly) -> Iterator[tuple[str, FunctionInfo]]:
    body = made.body
    for symbol, name in source_names(body.signatures).items():
        parameters = body.signatures[symbol]
        declared = source_parameters(symbol, len(parameters), body.type_symbols.get(symbol), made.kernels)
        declared = tuple(each._replace(fields=made.layouts.get(each.type, ())) for each in declared)
        registers, spill_bytes, shared_bytes = assembly.usage.get(symbol) or (None, None, None)
        info = FunctionInfo(symbol, parameters, registers, spill_bytes, shared_bytes, declared)
        short_names = [short for short, instance in body.instances.items() if instance == symbol]
        yield from ((short, info._replace(source_name=name)) for short in short_names)
        if not short_names:
            yield symbol if name in body.instances else name, info
