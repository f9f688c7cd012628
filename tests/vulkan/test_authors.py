"""Authors' shaders, from their source to a launch."""

import ctypes
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from ptxwheel import ArgumentError, ArgumentTypeError, Kernel, UnsupportedError
from ptxwheel.targets import VULKAN
from ptxwheel.vulkan import asarray
from ptxwheel.vulkan.batch import Batch
from tests.support.fixtures import build_cache, plain_environment, root_logger_kept, sample  # noqa: F401
from tests.support.on_vulkan import device_name, report_as
from tests.support.projects import CHECKOUT, call_hook
from tests.support.shaders import needs_slang, shader

pytestmark = [pytest.mark.vulkan, needs_slang]

EXAMPLE = CHECKOUT / "examples/softmax"


@pytest.fixture
def built(sample):  # noqa: F811
    """Gives the kernel of a source."""

    def build(source):
        return Kernel(
            sample.write({"kernels/k/k.slang": source}).bundle(archs="vulkan1.2"), VULKAN, device_name()
        )

    return build


def test_the_example_builds_and_passes_its_tests(tmp_path, build_cache):  # noqa: F811
    with zipfile.ZipFile(call_hook(EXAMPLE, "build_wheel", out=tmp_path)) as wheel:
        wheel.extractall(tmp_path / "site")
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PTXWHEEL_DEVICE": device_name()}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLE]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "18 passed" in done.stdout, done.stdout + done.stderr


def test_the_manuals_first_shader(built):
    source = re.search(r"(?s)```hlsl\n(.*?)```", (CHECKOUT / "docs/shaders.md").read_text())[1]
    kernel = built(source)
    for add, expected in [(True, 3), (False, 2)]:
        x, y = np.ones((2, 1000), np.float32)
        kernel.module("k", ADD=add).function("saxpy")(999, 2.0, x, y, grid=16)
        assert y.tolist() == [expected] * 999 + [1]
    saxpy = kernel.module("k").function("saxpy")
    with pytest.raises(ArgumentTypeError, match=r"float64.*const float\*"):
        saxpy(1, 2.0, np.ones(1), y, grid=1)
    with pytest.raises(ArgumentError, match="declares unsigned int"):
        saxpy(-1, 2.0, x, y, grid=1)


def test_structs_by_value_and_behind_pointers_are_as_in_c(built):
    class Padded(ctypes.Structure):
        _fields_ = (("big", ctypes.c_int64), ("small", ctypes.c_int))

    records = np.zeros(2, np.dtype([("big", "i8"), ("small", "i4")], align=True))
    records[1] = 5, 6
    parameters = "uniform int first, uniform Padded one, uniform int3 v, uniform Padded* many, uniform int* y"
    values = "first, int(one.big >> 32), one.small, v.z, int(many[1].big), many[1].small"
    body = f"int all[6] = {{{values}}}; for (int i = 0; i < 6; ++i) y[i] = all[i];"
    function = (
        built(shader(body, parameters, "struct Padded { int64_t big; int small; }")).module("k").function("k")
    )
    y = np.zeros(6, np.int32)
    function(1, Padded(2 << 32, 3), (ctypes.c_int * 3)(0, 0, 4), records, y, grid=1)
    assert y.tolist() == [1, 2, 3, 4, 5, 6]


def test_a_struct_by_the_names_of_its_fields(built):
    lead = """
        struct Inner { uint n; }
        struct Blend { float2 scale; float* inputs[2]; Inner inner[2][1]; float* y; }
    """
    body = """
        for (uint i = 0; i < p.inner[1][0].n; ++i)
          p.y[i] = dot(p.scale, float2(p.inputs[0][i], p.inputs[1][i]));
    """
    blend = built(shader(body, "uniform Blend p", lead)).module("k").function("k")
    a, b, y = (np.full(4, value, np.float32) for value in (1, 10, 0))
    fields = {"scale": {"x": 2, "y": 3}, "inputs": [a, b], "inner": [[{"n": 0}], [{"n": 3}]], "y": y}
    blend(fields, grid=1)
    assert y.tolist() == [32, 32, 32, 0]
    with pytest.raises(ArgumentTypeError, match="convert it to float32"):
        blend(fields | {"y": np.zeros(4)}, grid=1)


def test_only_what_a_shader_writes_is_copied_back(built, monkeypatch):
    report_as(monkeypatch, import_alignment=0)
    downloads, real = [], Batch.download
    monkeypatch.setattr(Batch, "download", lambda *given: downloads.append(given[-1]) or real(*given))
    copy = built(shader("y[0] = x[99];", "uniform int* x, uniform int* y")).module("k").function("k")
    x, y = np.arange(100, dtype=np.int32), np.zeros(1, np.int32)
    copy(x, y, grid=1)
    assert (y.tolist(), downloads) == ([99], [4])
    y.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        copy(x, y, grid=1)


def test_constants_size_shared_memory_up_to_the_devices_limit(built):
    lead = "[SpecializationConstant] const int N = 32;\ngroupshared int tile[N];"
    body = "tile[N - 1 - i] = x[i]; GroupMemoryBarrierWithGroupSync(); x[i] = tile[N - 32 + i];"
    kernel = built(shader(body, "uniform int* x, int i: SV_GroupIndex", lead))
    x = asarray(np.arange(32, dtype=np.int32), device=device_name())
    kernel.module("k", N=1000).function("k")(x, grid=1)
    assert np.asarray(x).tolist() == list(range(32))[::-1]
    with pytest.raises(UnsupportedError, match="4,000,000 bytes of shared memory"):
        kernel.module("k", N=1_000_000)
    with pytest.raises(ArgumentError, match="0 elements"):
        kernel.module("k", N=0)


def test_a_large_module_of_many_entry_points(built):
    body = "[ForceUnroll] for (int i = 0; i < 400; ++i) x[i] = i + {};"
    kernel = built("".join(shader(body.format(n), name=f"k{n}") for n in range(5)))
    assert kernel.info("k").ptx_bytes > 64 << 10
    x = np.zeros(400, np.int32)
    kernel.module("k").function("k3")(x, grid=1)
    assert x.tolist() == list(range(3, 403))
