"""Finds the header folders of the distributions that kernel.toml lists under `headers`."""

import functools
import hashlib
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

from ptxwheel_build.errors import BuildError

_HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".hh", ".hxx")


class Library(NamedTuple):
    folders: tuple[Path, ...]
    identity: str
    defines: tuple[str, ...]


@functools.cache
def find_library(name: str) -> Library:
    """Its folders are those named `include` that hold a header, the shallowest first."""
    from importlib import metadata

    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise BuildError(
            f'{name} is not installed. Add "{name}" to [build-system] requires in pyproject.toml, with an '
            "exact version if the wheel is to be reproducible."
        ) from None
    headers = [file for file in distribution.files or () if file.name.endswith(_HEADER_SUFFIXES)]
    found = {parent for file in headers for parent in file.parents if parent.name == "include"}
    if not found:
        raise BuildError(
            f"{name} {distribution.version} has no headers in a folder named `include`. Copy the headers "
            "into the project, and list their folder under `include`."
        )
    ordered = sorted(found, key=lambda folder: (len(folder.parts), folder))
    folders = [Path(os.path.abspath(str(distribution.locate_file(str(folder))))) for folder in ordered]
    if any(file.name in ("pybind11.h", "nanobind.h") for file in headers):
        folders.append(Path(sysconfig.get_path("include")))  # for Python.h
    hashes = sorted((str(file), file.hash.value if file.hash else "") for file in headers)
    identity = hashlib.sha256(repr((distribution.version, hashes)).encode()).hexdigest()
    # A CPU build of torch lacks one generated header under c10/cuda/, which only says how to link.
    is_torch = any(file.match("c10/cuda/CUDAMacros.h") for file in headers)
    return Library(tuple(folders), identity, ("C10_CUDA_NO_CMAKE_CONFIGURE_FILE",) if is_torch else ())
