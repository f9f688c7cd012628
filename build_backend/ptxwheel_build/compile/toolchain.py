"""Finds the compiler, its headers and the assembler in their wheels, never on the system.

Under pip's build isolation a search of the usual places misses those wheels and may find another toolkit.
"""

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ptxwheel_build.errors import BuildError

OWN_HEADERS = Path(__file__).parents[1] / "include"

_WINDOWS = os.name == "nt"
# For each distribution, a file that marks where it was put.
_LANDMARKS = {
    "nvidia-cuda-nvrtc-cu12": "cuda_nvrtc/" + ("bin/nvrtc64_120_0.dll" if _WINDOWS else "lib/libnvrtc.so.12"),
    "nvidia-cuda-nvcc-cu12": "cuda_nvcc/bin/" + ("ptxas.exe" if _WINDOWS else "ptxas"),
    "nvidia-cuda-runtime-cu12": "cuda_runtime/include/cuda_fp16.h",
    "nvidia-cuda-cccl-cu12": "cuda_cccl/include/cub",
}
INSTALL_ADVICE = (
    'Put "ptxwheel[build]" in [build-system] requires, or install it for a build with no isolation.'
)


@dataclass(frozen=True)
class Toolchain:
    nvrtc: Path
    nvrtc_release: str
    ptxas: Path
    include: tuple[Path, ...]
    identity: str
    """Differs if any tool or header does, and not with where they are installed."""


@functools.cache
def find_toolchain() -> Toolchain:
    from importlib import metadata

    paths, releases = [], []
    for name, landmark in _LANDMARKS.items():
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise BuildError(f"{name} is not installed. {INSTALL_ADVICE}") from None
        paths.append(Path(str(distribution.locate_file(f"nvidia/{landmark}"))))
        releases.append(distribution.version)
        if not paths[-1].exists():
            raise BuildError(f"{name} {distribution.version} lacks {paths[-1]}. Reinstall it.")
    nvrtc, ptxas, runtime_header, cub = paths
    include = (OWN_HEADERS, cub.parent, runtime_header.parent, ptxas.parent.parent / "include")
    identity = hashlib.sha256(repr((releases, _own_headers())).encode()).hexdigest()
    return Toolchain(nvrtc, releases[0], ptxas, include, identity)


@functools.cache
def self_contained_headers() -> frozenset[str]:
    """Those of our headers that read the same on every target: they lead to no more than integer types."""
    return frozenset(
        name for name, text in _own_headers() if not re.search(r"<cub/|<cuda/std/(?!cstdint|climits)", text)
    )


@functools.cache
def _own_headers() -> list[tuple[str, str]]:
    files = (path for path in OWN_HEADERS.rglob("*") if path.is_file())
    return sorted((path.relative_to(OWN_HEADERS).as_posix(), path.read_text("utf-8")) for path in files)
