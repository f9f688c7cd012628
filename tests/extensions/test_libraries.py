"""CUB's device-wide algorithms and CUTLASS's split products give right results, and raise no false alarm."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

import ptxwheel
from tests.support.extensions import EXTENSION, unpacked
from tests.support.projects import PYPROJECT, Sample
from tests.support.samples import needs, needs_nvcc

pytestmark = [needs_nvcc, pytest.mark.slow]

SOURCES = Path(__file__).parents[1] / "support/library_code"


def installed(folder, name, arch, settings=""):
    package = f"over_{name}"
    sources = {f"csrc/{file}": (SOURCES / file).read_bytes() for file in (f"{name}.cu", "device_array.hpp")}
    pyproject = (PYPROJECT + EXTENSION + settings).replace("mypkg", package)
    sample = Sample(folder / "project")
    sample.write(sources | {"pyproject.toml": pyproject, f"src/{package}/__init__.py": ""})
    site = unpacked(sample.hook("build_wheel", {"archs": arch}), folder / "site")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield lambda: ptxwheel.load_library(f"{package}._C")


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    yield from installed(tmp_path_factory.mktemp("cub"), "cub", "9.0")


@pytest.fixture(scope="module")
def cutlass(tmp_path_factory):
    headers = 'headers = ["nvidia-cutlass"]'
    yield from installed(tmp_path_factory.mktemp("cutlass"), "cutlass", "8.0", headers)


@pytest.fixture(autouse=True)
def _on_the_cpu_device(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("PTXWHEEL_CPU_ARCH", "9.0")


def address(array):
    return ctypes.c_void_p(array.ctypes.data)


def runs(x):
    return np.split(x, np.flatnonzero(np.diff(x)) + 1)


def segments(x):
    return np.split(x, [len(x) // 7] * 2)


ALGORITHMS = {
    "sum": lambda x: [x.sum()],
    "argmax": lambda x: [x.argmax()],
    "scan": np.cumsum,
    "scan_by_key": lambda x: np.concatenate([each.cumsum() for each in runs(x)]),
    "radix_sort": lambda x: np.tile(np.sort(x), 2),
    "merge_sort": np.sort,
    "select_odd": lambda x: x[x % 2 == 1],
    "partition_odd": lambda x: np.concatenate([x[x % 2 == 1], x[x % 2 == 0][::-1]]),
    "histogram": lambda x: np.bincount(x // 10, minlength=100),
    "reduce_by_key": lambda x: [each.sum() for each in runs(x)],
    "segmented_sum": lambda x: [each.sum() for each in segments(x)],
    "segmented_sort": lambda x: np.concatenate([np.sort(each) for each in segments(x)]),
}


@pytest.mark.parametrize("is_lent", [False, True], ids=["cudaMalloc", "the caller's workspace"])
@pytest.mark.parametrize("n", [77, 30_001], ids=["part of a tile", "several tiles"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_cub(cub, name, n, is_lent):
    chance = np.random.default_rng(0)
    x = chance.integers(1000, size=n, dtype=np.int32).repeat(chance.integers(1, 4, n))[:n]
    y = np.zeros(2 * n + 256, np.int32)
    workspace = np.empty(1 << 20, np.uint8)
    length = cub()[name](address(x), address(y), n, address(workspace) if is_lent else None)
    assert np.array_equal(y[:length], ALGORITHMS[name](x))


@needs("nvidia-cutlass")
@pytest.mark.parametrize(("m", "n", "k"), [(50, 40, 2056), (130, 120, 2056)])
@pytest.mark.parametrize("name", ["serial_split_k", "parallel_split_k", "stream_k"])
def test_cutlass(cutlass, name, m, n, k):
    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, k)).astype(np.float16) for rows in (m, n))
    c = np.zeros((m, n), np.float32)
    with ptxwheel.cpu.counting() as counts:
        assert cutlass()[name](address(a), address(b), address(c), m, n, k) == 0
    assert np.array_equal(c, a.astype(np.float32) @ b.T.astype(np.float32))
    polls = any("acquire" in line.opcode or ".cas" in line.opcode for line in counts.instructions_by_line)
    assert polls == (name != "parallel_split_k"), "its blocks must wait for each other"
