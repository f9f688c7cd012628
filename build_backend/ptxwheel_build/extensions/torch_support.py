"""Builds sources that include torch's or pybind11's headers against the stand-in in stand_in/."""

import re
import sysconfig
from pathlib import Path

from ptxwheel_build.config.extension_spec import ExtensionSpec
from ptxwheel_build.extensions.support import Support

_STAND_IN = Path(__file__).with_name("stand_in")
_REPLACED = ("torch/", "ATen/", "c10/", "THC/", "pybind11/")
# These need nothing of libtorch but its stable C interface, so torch's own are used.
_STABLE = ("torch/csrc/stable/", "torch/headeronly/", "torch/csrc/inductor/aoti_torch/")

# For each of the stand-in's headers, the names that sources include it by.
_PROVIDES = {
    "macros.h": r"c10/macros/(Macros|Export)\.h | c10/util/(Optional|string_view)\.h | torch/version\.h",
    "errors.h": r"c10/util/(Exception|Logging|StringUtil)\.h",
    "numbers.h": r"c10/util/(Half|BFloat16|Float8_e4m3fn|Float8_e5m2|complex)\.h",
    "dispatch.h": r"""ATen/(Dispatch|AccumulateType|OpMathType|ceil_div)\.h
        | c10/util/(ArrayRef|irange|typeid)\.h
        | c10/core/(Device|DeviceType|Layout|MemoryFormat|Scalar|ScalarType|TensorOptions)\.h""",
    "tensor.h": r"""ATen/(ATen|Context|DeviceGuard|Functions|Operators)\.h
        | ATen/Tensor(Indexing|Operators|Utils)?\.h
        | ATen/core/(Tensor|TensorAccessor|TensorBase|TensorBody)\.h | ATen/ops/\w+\.h
        | c10/core/(DeviceGuard|GradMode)\.h | torch/serialize/tensor\.h""",
    "library.h": r"torch/(all|extension|library|python|script|torch|types|nn/functional)\.h",
    "pybind.h": r"""torch/(extension|python|torch|csrc/utils/pybind)\.h
        | pybind11/(pybind11|pytypes|stl)\.h""",
    "cuda.h": r"c10/cuda/CUDA(Functions|Guard|Stream)\.h | ATen/cuda/CUDAContext(Light)?\.h",
    "cuda_errors.h": r"c10/cuda/CUDAException\.h | ATen/cuda/Exceptions\.h",
    "atomics.cuh": r"ATen/cuda/Atomic\.cuh | THC/THCAtomics\.cuh",
}
# What torch's BuildExtension defines. Without the first four, a sum of two halves would be ambiguous.
_TORCHS_DEFINES = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "__CUDA_NO_HALF2_OPERATORS__",
    "TORCH_API_INCLUDE_EXTENSION_H",
)
_SEE = "docs/torch-extensions.md lists what it has"


def support_for(spec: ExtensionSpec, included: frozenset[str]) -> Support:
    replaced = sorted(
        name for name in included if name.startswith(_REPLACED) and not name.startswith(_STABLE)
    )
    is_stable = any(name.startswith(_STABLE) for name in included)
    include, defines = [], {}
    if "Python.h" in included:
        include.append(Path(sysconfig.get_path("include")))
        defines["Py_LIMITED_API"] = "0x030B0000"
    if not replaced and not is_stable:
        return Support(include=tuple(include), defines=defines)
    defines["TORCH_EXTENSION_NAME"] = spec.name.rpartition(".")[2]
    if is_stable or any(not name.startswith("pybind11/") for name in replaced):
        defines |= dict.fromkeys(_TORCHS_DEFINES, "1")
    if is_stable:
        defines |= {"PTXWHEEL_TORCH_HEADERS": "1", "TORCH_TARGET_VERSION": "0x020A000000000000"}
    return Support(
        requirements=("torch>=2.10",) if is_stable else (),
        headers=("torch",) if is_stable else (),
        include=(_STAND_IN / "include", *include),
        generated={name: _header(name) for name in replaced},
        defines=defines,
        sources=(_STAND_IN / "src/all.cpp",),
        imported=r"aoti_torch_\w+|torch_\w+",
        hint=_hint,
    )


def _header(name: str) -> str:
    ours = [header for header, names in _PROVIDES.items() if re.fullmatch(names, name, re.VERBOSE)]
    if not ours:
        return f'#error "ptxwheel\'s stand-in for ATen and pybind11 lacks <{name}>: {_SEE}"\n'
    return "".join(f"#include <ptxwheel/aten/{header}>\n" for header in ours)


_NAME = r"((?:at|c10|torch|py|pybind11)\b[\w:]*)"
# How g++ and nvcc say that a name is missing, or takes other arguments.
_MISSING = [
    (
        rf"\W(?:class |struct |const class )?{_NAME}\W(?: \{{aka.*?\}})? has no member (?:named )?\W(\w+)",
        r"\1::\2",
    ),
    (rf"\W(\w+)\W (?:is not a member of|in namespace) \W{_NAME}", r"\2::\1"),
    (rf"no matching function for call to \W{_NAME}", r"this form of \1"),
    (rf"(?:no instance of overloaded function|no instance of constructor) \W{_NAME}", r"this form of \1"),
    (rf"\W{_NAME}\W has not been declared", r"\1"),
    (r"\W((?:AT|C10|TORCH|PYBIND11)_\w+)\W (?:was not declared|is undefined)", r"\1"),
]


def _hint(output: str) -> str:
    found = [match.expand(name) for pattern, name in _MISSING for match in re.finditer(pattern, output)]
    if not found:
        return ""
    return f"ptxwheel's stand-in for ATen and pybind11 lacks {', '.join(dict.fromkeys(found))}: {_SEE}."
