"""Finds the compilers, their headers and the assembler in their wheels, never on the system.

Under pip's build isolation a search of the usual places misses those wheels and may find another toolkit.
"""

import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from ptxwheel.targets import PTX_RELEASES, Version
from ptxwheel_build.errors import BuildError

OWN_HEADERS = Path(os.path.abspath(__file__)).parents[1] / "include"
INSTALL_ADVICE = (
    'Put "ptxwheel[build]" in [build-system] requires, or install it for a build with no isolation.'
)

_WINDOWS = os.name == "nt"
_EXE = ".exe" if _WINDOWS else ""
# For each distribution, a file under nvidia/ that marks where it was installed.
_NVRTC_WHEELS = {
    "nvidia-cuda-nvrtc-cu12": "cuda_nvrtc/" + ("bin/nvrtc64_120_0.dll" if _WINDOWS else "lib/libnvrtc.so.12"),
    "nvidia-cuda-nvcc-cu12": f"cuda_nvcc/bin/ptxas{_EXE}",
    "nvidia-cuda-runtime-cu12": "cuda_runtime/include/cuda_fp16.h",
    "nvidia-cuda-cccl-cu12": "cuda_cccl/include/cub",
}
_NVCC_WHEELS = {
    "nvidia-cuda-nvcc==13.0.88": f"cu13/bin/nvcc{_EXE}",
    "nvidia-nvvm==13.0.88": f"cu13/nvvm/bin/cicc{_EXE}",
    "nvidia-cuda-crt==13.0.88": "cu13/include/crt",
    "nvidia-cuda-runtime==13.0.96": "cu13/include/cuda_runtime.h",
    "nvidia-cuda-cccl==13.0.85": "cu13/include/cccl",
}
NVCC_REQUIREMENTS = list(_NVCC_WHEELS)
"""What a build needs if a kernel has `compiler = "nvcc"`. The `nvcc` extra lists them too."""


@dataclass(frozen=True)
class Toolchain:
    compiler: Path
    release: str
    ptxas: Path
    include: tuple[Path, ...]
    identity: str
    """The versions of its wheels, which do not depend on where they are installed."""

    @property
    def newest_ptx_version(self) -> Version:
        release = tuple(map(int, self.release.split(".")[:2]))
        return max(version for version, first in PTX_RELEASES.items() if first <= release)


@functools.cache
def find_toolchain() -> Toolchain:
    """NVRTC, with the assembler that also checks `.ptx` sources."""
    (nvrtc, ptxas, runtime_header, cub), releases = _locate(_NVRTC_WHEELS, INSTALL_ADVICE)
    include = (OWN_HEADERS, cub.parent, runtime_header.parent, ptxas.parent.parent / "include")
    return Toolchain(nvrtc, releases[0], ptxas, include, " ".join(releases))


@functools.cache
def find_nvcc_toolchain() -> Toolchain:
    advice = 'For `compiler = "nvcc"` in a build with no isolation, install "ptxwheel[nvcc]".'
    (nvcc, cicc, crt, runtime_header, cccl), releases = _locate(_NVCC_WHEELS, advice)
    if not cicc.is_relative_to(nvcc.parent.parent):
        raise BuildError(f"{nvcc} needs nvidia-nvvm beside it, and that is at {cicc}. {advice}")
    if len({tuple(release.split(".")[:2]) for release in releases[:3]}) > 1:
        raise BuildError(f"nvcc's wheels are of different releases ({', '.join(releases[:3])}). {advice}")
    # Under isolation, a wheel that another build requirement brought is installed apart from the rest.
    include = tuple(dict.fromkeys([runtime_header.parent, crt.parent, cccl]))
    return Toolchain(nvcc, releases[0], nvcc.with_name(f"ptxas{_EXE}"), include, " ".join(releases))


@functools.cache
def own_headers() -> dict[str, str]:
    """A digest of each of ptxwheel's headers, by the name under which it is included."""
    return {
        path.relative_to(OWN_HEADERS).as_posix(): hashlib.sha256(path.read_text("utf-8").encode()).hexdigest()
        for path in OWN_HEADERS.rglob("*")
        if path.is_file()
    }


def _locate(wheels: dict[str, str], advice: str) -> tuple[list[Path], list[str]]:
    from importlib import metadata

    paths, releases = [], []
    for requirement, landmark in wheels.items():
        name = requirement.partition("==")[0]
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise BuildError(f"{name} is not installed. {advice}") from None
        paths.append(Path(os.path.abspath(str(distribution.locate_file(f"nvidia/{landmark}")))))
        releases.append(distribution.version)
        if not paths[-1].exists():
            raise BuildError(f"{name} {distribution.version} lacks {paths[-1]}. {advice}")
    return paths, releases
