"""Builds the extensions in torch_code/: with ptxwheel, and one of them against torch itself too."""

import functools
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.extensions import unpacked
from tests.support.projects import PYPROJECT, Sample

SOURCES = Path(__file__).with_name("torch_code")
_TABLES = {
    "classic": 'sources = ["classic.cu"]',
    "stable": 'sources = ["stable.cu"]\ndefines = { USE_CUDA = 1 }',
    "like_torch": 'sources = ["like_torch.cpp", "empty.cu"]\noptions = ["-Xcompiler=-O0"]',
}


def with_sources(sample, name, table):
    package = f"{name}_package"
    sample.write({"empty.cu": "", "src/mypkg/__init__.py": None, f"src/{package}/__init__.py": ""})
    table = f'\n[[tool.ptxwheel.extension]]\nname = "{name}"\n{table}\n'
    return sample.write({"pyproject.toml": PYPROJECT.replace("mypkg", package) + table})


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="torch-extensions-")


def shared_build_cache():
    """So that the stand-in and the runtime are compiled once."""
    return mock.patch.dict(os.environ, PTXWHEEL_BUILD_CACHE=str(Path(_scratch().name, "cache")))


@functools.cache
def site_with(name):
    """A folder in which the module NAME_c is installed. It is built once in a process."""
    folder = Path(_scratch().name, name)
    sample = with_sources(Sample(folder / "project"), f"{name}_c", _TABLES[name])
    sample.write({path.name: path.read_bytes() for path in SOURCES.glob("*.c*")})
    with shared_build_cache():
        return installed(sample, folder / "site")


def installed(sample, folder):
    return unpacked(sample.hook("build_wheel", {"spill-report": "off"}), folder)


def build_against_torch(source, name, folder, *options):
    """As torch's BuildExtension would, for a source with no kernels."""
    from torch.utils.cpp_extension import include_paths, library_paths

    folders = [f"-I{each}" for each in [*include_paths(), sysconfig.get_path("include")]]
    libraries = [f"-L{library_paths()[0]}", "-ltorch_cpu", "-lc10", "-ltorch_python"]
    command = [
        "g++",
        "-std=c++20",
        "-w",
        "-shared",
        "-fPIC",
        f"-DTORCH_EXTENSION_NAME={name}",
        *options,
        *folders,
    ]
    subprocess.run([*command, source, *libraries, "-o", folder / f"{name}.so"], check=True)
    return folder
