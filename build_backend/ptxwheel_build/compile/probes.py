"""C++ that the build appends to a source, so that the PTX answers two questions.

One is which symbol each entry of `instantiate` has. The other is which parameter types an `extern "C"` kernel
has, since its symbol does not spell them. Each answer is a variable, which is taken out of the PTX again.
"""

import re
from collections.abc import Iterable, Mapping

from ptxwheel_build.compile.declarations import Declaration

TYPE_PROBES = "ptxwheel-type-probes"
"""The file name under which the compiler reports errors in `type_probes`."""

_ANSWER = re.compile(
    r"\n(?:\.\w+ )?\.global \.align 8 \.[ub]64 PTXWHEEL_(INSTANCE|TYPE)_(\w+) = (?:generic\()?([\w$]+)\)?;"
)
_TYPE_CARRIER = re.compile(r"\n(?:\.\w+ )?\.global \.align 1 \.[ub]8 [\w$]*13ptxwheel_typeI[\w$]+;")


def instance_probes(instances: Mapping[str, str]) -> str:
    return "".join(
        f'\n#line 1 "instantiate.{name}"\n'
        f'extern "C" {{ __device__ auto PTXWHEEL_INSTANCE_{name} = {text}; }}\n'
        for name, text in instances.items()
    )


def type_probes(kernels: Iterable[Declaration]) -> str:
    probes = {
        f"__device__ void* PTXWHEEL_TYPE_{kernel.name.rpartition(':')[2]} = "
        f"&ptxwheel_type<decltype(::{kernel.name})>;\n": None
        for kernel in kernels
        if kernel.has_c_linkage
    }
    if not probes:
        return ""
    carrier = "template <class> __device__ char ptxwheel_type;"
    return f'\n#line 1 "{TYPE_PROBES}"\n{carrier}\nextern "C" {{\n{"".join(probes)}}}\n'


def take_answers(ptx: str) -> tuple[str, dict[str, str], dict[str, str]]:
    """The PTX without the probes, the symbol of each instance, and a symbol with each C kernel's type."""
    answers: dict[str, dict[str, str]] = {"INSTANCE": {}, "TYPE": {}}
    for kind, name, symbol in _ANSWER.findall(ptx):
        answers[kind][name] = symbol
    ptx = _TYPE_CARRIER.sub("", _ANSWER.sub("", ptx))
    for symbol in map(re.escape, answers["INSTANCE"].values()):
        # Taking a kernel's address makes the compiler declare it before it defines it.
        if not re.search(rf"{symbol}[;,)}}]", ptx):
            ptx = re.sub(rf"\n(?:\.\w+ )?\.entry {symbol}\n\([^()]*\)[^;{{]*;", "", ptx)
    return ptx, answers["INSTANCE"], answers["TYPE"]
