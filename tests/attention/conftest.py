"""Each test that takes one of these fixtures runs on the CPU device, and under `-m gpu` on each target."""

import tomllib
import zlib
from pathlib import Path

import pytest

from ptxwheel import cpu, driver
from ptxwheel.targets import parse_target
from tests.attention.on_cpu import cpu_attention
from tests.attention.on_gpu import GpuAttention

MATRIX = tomllib.loads((Path(__file__).parents[2] / "arch_matrix.toml").read_text())["targets"]

# One for each distinct set of sources or shared-memory limit. The others compile to the same code.
CPU_TARGETS = ["5.0", "7.5", "8.0", "8.6", "9.0a"]
CPU_FAMILIES = [
    ("5.0", "simt"), ("7.5", "decode"), ("7.5", "prefill"),
    ("8.0", "decode"), ("8.0", "prefill"), ("9.0a", "wgmma"),
]  # fmt: skip


def families_of(target):
    if parse_target(target).capability < (7, 5):
        return ["simt"]
    return ["wgmma"] if target == "9.0a" else ["decode", "prefill"]


def _on(machine, *case):
    marks = [pytest.mark.gpu] if machine == "gpu" else []
    return pytest.param((machine, *case), id="-".join((machine, *case)), marks=marks)


def _load(monkeypatch, machine, target):
    monkeypatch.setenv("PTXWHEEL_TUNING", "off")
    if machine == "cpu":
        # So few that even small cases give each persistent block several work items.
        return cpu_attention(monkeypatch, target, multiprocessors=3)
    if not parse_target(target).runs_on(driver.device(0).arch):
        pytest.skip(f"{driver.device(0).name} cannot run target {target}")
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    return GpuAttention()


@pytest.fixture(autouse=True)
def _strict():
    with cpu.strict():
        yield


@pytest.fixture
def counts():
    with cpu.counting() as counted:
        yield counted


@pytest.fixture(params=[_on("cpu", each) for each in CPU_TARGETS] + [_on("gpu", each) for each in MATRIX])
def attention(request, monkeypatch):
    """One target, with the planner's own choices."""
    return _load(monkeypatch, *request.param)


@pytest.fixture(params=[_on("cpu", "older"), _on("cpu", "newer")] + [_on("gpu", each) for each in MATRIX])
def sampled(request, monkeypatch):
    """As `attention`, for a test with many cases. On the CPU device, each case picks two of the targets."""
    machine, target = request.param
    if machine == "cpu":
        choices = CPU_TARGETS[:2] if target == "older" else CPU_TARGETS[2:]
        target = choices[zlib.crc32(request.node.name.encode()) % len(choices)]
    return _load(monkeypatch, machine, target)


@pytest.fixture(
    params=[_on("cpu", *each) for each in CPU_FAMILIES]
    + [_on("gpu", target, name) for target in MATRIX for name in families_of(target)]
)
def family(request, monkeypatch):
    """One kernel family, even for shapes that the planner would give to another, wherever it can run them."""
    machine, target, name = request.param
    attention = _load(monkeypatch, machine, target)
    attention.override(family=name)
    attention.family = name
    return attention


@pytest.fixture(params=[_on("cpu", "9.0a"), _on("gpu", "9.0a")])
def hopper(request, monkeypatch):
    return _load(monkeypatch, *request.param)


@pytest.fixture(params=[1, 3], ids=["unsplit", "split"])
def splits(request):
    return request.param


@pytest.fixture
def host(monkeypatch):
    """For tests of the host side alone."""
    return cpu_attention(monkeypatch, "8.0")
