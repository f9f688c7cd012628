"""Tiny projects, and ways to build them."""

import contextlib
import re
import textwrap
import zipfile
from pathlib import Path

import pytest

import ptxwheel_build
from ptxwheel.bundle import Bundle
from ptxwheel_build.config.project import read_project
from ptxwheel_build.dist.bundles import Release, build_bundles
from ptxwheel_build.errors import BuildError

CHECKOUT = Path(__file__).parents[2]

PYPROJECT = """\
[build-system]
requires = ["ptxwheel[build]"]
build-backend = "ptxwheel_build"

[project]
name = "My.Project"
version = "1.0"
readme = { text = "Some kernels.", content-type = "text/markdown" }
dependencies = ["ptxwheel"]

[tool.ptxwheel]
package = "mypkg"
"""

SAXPY = """\
extern "C" __global__ void saxpy(int n, float a, const float* x, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += a * x[i];
}
"""


def storing(expression, name="k"):
    """A kernel whose PTX shows the value of an integer expression. See `stored`."""
    return f'extern "C" __global__ void {name}(int* p) {{ *p = {expression}; }}\n'


def stored(bundle, module="k", target="8.0", **constants):
    (value,) = re.findall(r"mov\.[usb]32\s+%r\d+, (-?\d+);", bundle.ptx(target, module, constants))
    return int(value)


class Sample:
    """A project on disk, with one package and the matrix [8.0]."""

    def __init__(self, root):
        self.root = root
        self.write(
            {
                "pyproject.toml": PYPROJECT,
                "arch_matrix.toml": 'targets = ["8.0"]\n',
                "src/mypkg/__init__.py": "",
            }
        )

    def write(self, files):
        """Text, bytes, or None to delete."""
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return self

    def kernel(self, source=SAXPY, toml=None):
        """Kernel "k", with the file k.cu."""
        return self.write(
            {"kernels/k/k.cu": source} | ({} if toml is None else {"kernels/k/kernel.toml": toml})
        )

    def bundles(self, **settings):
        """Build the kernels alone, without setuptools."""
        built = build_bundles(read_project(self.root, settings), Release("My.Project", "1.0"))
        return {name.removesuffix(".ptxb"): Bundle(data, name) for name, data in built.items()}

    def bundle(self, **settings):
        return self.bundles(**settings)["k"]

    def error(self, **settings):
        with pytest.raises(BuildError) as caught:
            self.bundles(**settings)
        return str(caught.value)

    def hook(self, name, settings=None, out=None):
        return call_hook(self.root, name, settings, out)


def call_hook(root, name, settings=None, out=None):
    """Returns the path of what the hook made."""
    out = out or root.with_name(f"{root.name}-dist")
    out.mkdir(exist_ok=True)
    with contextlib.chdir(root):
        return out / getattr(ptxwheel_build, name)(str(out), settings)


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def assert_mentions(message, *parts):
    missing = [part for part in parts if part not in message]
    assert not missing, f"{missing} not in:\n{message}"
