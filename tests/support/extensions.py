"""Projects with extensions, and the one in host_code/ that exercises the runtime."""

import functools
import tempfile
import zipfile
from pathlib import Path

from tests.support.projects import PYPROJECT, Sample

EXTENSION = """
[[tool.ptxwheel.extension]]
name = "mypkg._C"
sources = ["csrc/*"]
"""

STORING = """\
#include "value.h"
__global__ void store(int* p) { *p = VALUE; }
extern "C" int stored() {
  int *p, value = 0;
  cudaMalloc(&p, sizeof value);
  store<<<1, 1>>>(p);
  cudaMemcpy(&value, p, sizeof value, cudaMemcpyDeviceToHost);
  return value;
}
"""


def with_extension(sample, more="", table=EXTENSION):
    """`stored()` of its library returns VALUE, which is 7, by way of a kernel."""
    pyproject = PYPROJECT.replace('package = "mypkg"\n', "") + table + more
    return sample.write(
        {"pyproject.toml": pyproject, "csrc/k.cu": STORING, "csrc/value.h": "#define VALUE 7\n"}
    )


def unpacked(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@functools.cache
def _scenarios():
    folder = tempfile.TemporaryDirectory(prefix="scenarios-")
    sources = {
        f"csrc/{path.name}": path.read_bytes() for path in Path(__file__).with_name("host_code").iterdir()
    }
    pyproject = (PYPROJECT + EXTENSION).replace("mypkg", "scenarios")
    sample = Sample(Path(folder.name, "project"))
    sample.write(sources | {"pyproject.toml": pyproject, "src/scenarios/__init__.py": ""})
    sample.write({"src/mypkg/__init__.py": None})
    unpacked(sample.hook("build_wheel", {"archs": "8.0 9.0"}), Path(folder.name, "site"))
    return folder


def scenarios_site():
    """A folder in which the extension scenarios._C is installed. It is built once in a process."""
    return Path(_scenarios().name, "site")
