"""An extension's files, and the headers and wheels that they call for."""

import dataclasses
import re
from typing import NamedTuple

from ptxwheel_build.compile.shaders import slang_requirements
from ptxwheel_build.compile.sources import SourceTree
from ptxwheel_build.compile.toolchain import NVCC_REQUIREMENTS
from ptxwheel_build.config.extension_spec import ExtensionSpec
from ptxwheel_build.config.project import Project
from ptxwheel_build.extensions.support import Support
from ptxwheel_build.extensions.torch_support import support_for

_INCLUDE = re.compile(r'(?m)^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]')
# By the start of a header's name, the wheel of CUDA 13.0 that has it.
_NVIDIA_WHEELS = {
    "cublas": "nvidia-cublas==13.0.2.14",
    "cuda_profiler_api": "nvidia-cuda-profiler-api==13.0.85",
    "cufft": "nvidia-cufft==12.0.0.61",
    "curand": "nvidia-curand==10.4.0.35",
    "cusolver": "nvidia-cusolver==12.0.4.66",
    "cusparse": "nvidia-cusparse==12.6.3.3",
    "nvtx3/": "nvidia-nvtx==13.0.85",
}


class Inputs(NamedTuple):
    digests: dict[str, str | None]
    """Of each file of the project that the sources could read, as in `SourceTree`."""
    support: Support
    nvidia_wheels: tuple[str, ...]
    """An #include under a false condition also counts, so their absence alone is no error."""


def read_inputs(spec: ExtensionSpec) -> Inputs:
    kernel = spec.as_kernel()
    tree = SourceTree(spec.root, kernel)
    files = tree.add(kernel.modules[0]).files
    included = frozenset(name for file in files for name in _INCLUDE.findall(tree.text(file)))
    foreign = {name for name in included if not any(f"/{file}".endswith(f"/{name}") for file in files)}
    wheels = [wheel for start, wheel in _NVIDIA_WHEELS.items() if any(n.startswith(start) for n in foreign)]
    support = support_for(spec, included)
    support = dataclasses.replace(support, headers=(*spec.headers, *support.headers))
    return Inputs(tree.digests, support, tuple(wheels))


def build_requirements(project: Project) -> list[str]:
    """The compilers and headers that its kernels and extensions call for."""
    wanted = [*(NVCC_REQUIREMENTS if project.uses_nvcc else []), *slang_requirements(project)]
    for need in map(read_inputs, project.extensions):
        wanted += [*NVCC_REQUIREMENTS, *need.support.requirements, *need.nvidia_wheels]
    return list(dict.fromkeys(wanted))
