"""The parameter lists of a module's kernels."""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

from ptxwheel.errors import BundleError

if TYPE_CHECKING:
    from ptxwheel.ptx.module import Function, PtxModule

Kind = Literal["integer", "float", "struct"]

_SIZES = {f".{letter}{8 * size}": size for letter in "busf" for size in (1, 2, 4, 8, 16)}


class Parameter(NamedTuple):
    """One kernel parameter, and its place in the parameter block.

    PTX does not tell signed from unsigned, nor a pointer from a 64-bit integer: all are "integer".
    Anything of class type, `__half` included, is a "struct".
    """

    kind: Kind
    size: int
    alignment: int
    offset: int


def signatures(module: "PtxModule") -> dict[str, tuple[Parameter, ...]]:
    """Map the symbol of each kernel that has a body to its parameters."""
    return {
        function.name: _parameters(module, function) for function in module.functions if function.is_kernel
    }


def block_size(parameters: tuple[Parameter, ...]) -> int:
    """The bytes from the start of the first parameter to the end of the last."""
    return parameters[-1].offset + parameters[-1].size if parameters else 0


def _parameters(module: "PtxModule", kernel: "Function") -> tuple[Parameter, ...]:
    parameters = []
    end = 0
    for declared in kernel.parameters:
        dimensions = declared.declarators[0].dimensions
        element_size = _SIZES.get(declared.type, 0) * declared.lanes
        size = element_size * math.prod(dimensions)
        if declared.space != ".param" or not 0 < size < 1 << 31:
            text = module.code[declared.start : declared.end][:200]
            raise BundleError(
                f"Kernel {kernel.name} has a parameter that ptxwheel cannot pass: {text!r}. "
                "Use numbers, pointers and structs."
            )
        alignment = declared.alignment or element_size
        is_struct = dimensions or declared.lanes > 1
        kind: Kind = "struct" if is_struct else "float" if declared.type[1] == "f" else "integer"
        offset = -(-end // alignment) * alignment
        parameters.append(Parameter(kind, size, alignment, offset))
        end = offset + size
    return tuple(parameters)
