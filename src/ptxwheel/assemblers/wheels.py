"""Finds the files of NVIDIA's wheels along `sys.path`, where each wheel may have a folder of its own."""

import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

_WINDOWS = sys.platform == "win32"
PROGRAM_SUFFIX = ".exe" if _WINDOWS else ""
# CUDA 12's comes first: its cubins load under drivers of both major releases.
NVIDIA_PTXAS = tuple(f"nvidia/{folder}/bin/ptxas{PROGRAM_SUFFIX}" for folder in ("cuda_nvcc", "cu13"))
NVJITLINK = {
    12: "nvidia/nvjitlink/" + ("bin/nvJitLink_120_0.dll" if _WINDOWS else "lib/libnvJitLink.so.12"),
    13: "nvidia/cu13/" + ("bin/x86_64/nvJitLink_130_0.dll" if _WINDOWS else "lib/libnvJitLink.so.13"),
}
"""By CUDA's major release."""


class WheelFile(NamedTuple):
    name: str
    """Within its wheel."""
    path: str


def find_in_wheels(*names: str) -> Iterator[WheelFile]:
    """This imports no package, nor the slow importlib.metadata."""
    for name in names:
        for folder in sys.path:
            if os.path.isabs(folder) and os.path.isfile(path := os.path.normpath(os.path.join(folder, name))):
                yield WheelFile(name, path)
