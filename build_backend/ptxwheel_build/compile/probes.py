"""C++ that the build appends to a source, so that the PTX answers two questions.

One is which symbol each entry of `instantiate` has. The other is which parameter types an `extern "C"` kernel
has, since its symbol does not spell them. Each answer is a variable, which is taken out of the PTX again.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ptxwheel.ptx.module import PtxModule
from ptxwheel.ptx.operands import Applied, Symbol, parse_operand
from ptxwheel_build.compile.cpp_parser import Declaration
from ptxwheel_build.errors import BuildError

TYPE_PROBES = "ptxwheel-type-probes"
"""The file name under which the compiler reports errors in `type_probes`."""

LAYOUT = "PTXWHEEL_LAYOUT_"
_INSTANCE, _TYPE = "PTXWHEEL_INSTANCE_", "PTXWHEEL_TYPE_"


def instance_probes(instances: Mapping[str, str]) -> str:
    return "".join(
        f'\n#line 1 "instantiate.{name}"\nextern "C" {{ __device__ auto {_INSTANCE}{name} = {text}; }}\n'
        for name, text in instances.items()
    )


def type_probes(kernels: Iterable[Declaration]) -> str:
    probes = {
        f"__device__ void* {_TYPE}{kernel.name.rpartition(':')[2]} = "
        f"&ptxwheel_type<decltype(::{kernel.name})>;\n": None
        for kernel in kernels
        if kernel.has_c_linkage
    }
    if not probes:
        return ""
    carrier = "template <class> __device__ char ptxwheel_type;"
    return f'\n#line 1 "{TYPE_PROBES}"\n{carrier}\nextern "C" {{\n{"".join(probes)}}}\n'


class Answers(NamedTuple):
    instances: dict[str, str]
    """The symbol of each entry of `instantiate`."""
    types: dict[str, str]
    """For each `extern "C"` kernel, a symbol that spells its type."""
    layouts: list[str]
    """For each struct that `layouts.py` probed, a symbol that spells its layout."""
    variables: set[str]
    """The variables that only the probes needed."""


def read_answers(module: PtxModule) -> Answers:
    answers = Answers({}, {}, [], set())
    for variable in (each for declaration in module.variables() for each in declaration.declarators):
        if not variable.name.startswith((_INSTANCE, _TYPE, LAYOUT)):
            continue
        value = parse_operand(variable.initial or "0")
        value = value.argument if isinstance(value, Applied) else value
        answers.variables.add(variable.name)
        if variable.name.startswith(_INSTANCE):
            if isinstance(value, Symbol):  # otherwise it is no kernel, which the build reports
                answers.instances[variable.name.removeprefix(_INSTANCE)] = value.name
        elif isinstance(value, Symbol) and variable.name.startswith(LAYOUT):
            answers.layouts.append(value.name)
            answers.variables.add(value.name)
        elif isinstance(value, Symbol):
            answers.types[variable.name.removeprefix(_TYPE)] = value.name
            answers.variables.add(value.name)
        else:
            raise BuildError(f"{variable.name} holds no address. Names that start so are the build's own.")
    return answers
