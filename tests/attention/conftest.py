"""A test that takes one of these fixtures runs on the CPU device and Vulkan, and with `-m gpu` on a GPU."""

import zlib

import pytest

from ptxwheel import cpu
from tests.support.machines import (
    CPU_FAMILIES,
    CPU_TARGETS,
    MATRIX,
    families_of,
    load_attention,
    on_machine,
)
from tests.support.on_cpu import cpu_attention


@pytest.fixture(autouse=True)
def _strict():
    with cpu.strict():
        yield


@pytest.fixture
def counts():
    with cpu.counting() as counted:
        yield counted


@pytest.fixture(
    params=[on_machine("cpu", each) for each in CPU_TARGETS]
    + [on_machine("vulkan", "")]
    + [on_machine("gpu", each) for each in MATRIX]
)
def attention(request, monkeypatch):
    """One target, with the planner's own choices."""
    return load_attention(monkeypatch, *request.param)


@pytest.fixture(
    params=[on_machine("cpu", "older"), on_machine("cpu", "newer"), on_machine("vulkan", "")]
    + [on_machine("gpu", each) for each in MATRIX]
)
def sampled(request, monkeypatch):
    """As `attention`, for a test with many cases. On the CPU device, each case picks two of the targets."""
    machine, target = request.param
    if machine == "cpu":
        choices = CPU_TARGETS[:2] if target == "older" else CPU_TARGETS[2:]
        target = choices[zlib.crc32(request.node.name.encode()) % len(choices)]
    return load_attention(monkeypatch, machine, target)


@pytest.fixture(
    params=[on_machine("cpu", *each) for each in CPU_FAMILIES]
    + [on_machine("vulkan", "", name) for name in ("decode", "prefill", "matrix")]
    + [on_machine("gpu", target, name) for target in MATRIX for name in families_of(target)]
)
def family(request, monkeypatch):
    """One kernel family, even for shapes that the planner would give to another, wherever it can run them."""
    machine, target, name = request.param
    attention = load_attention(monkeypatch, machine, target)
    if name == "tcgen05" and not attention.addons:
        pytest.skip("tcgen05 needs compute capability 10.0 or 10.3")
    attention.override(family=name)
    attention.family = name
    return attention


@pytest.fixture(params=[on_machine("cpu", "9.0a"), on_machine("gpu", "9.0a")])
def hopper(request, monkeypatch):
    return load_attention(monkeypatch, *request.param)


@pytest.fixture(params=[on_machine(each, "10.0", rows) for each in ("cpu", "gpu") for rows in ("256", "512")])
def blackwell(request, monkeypatch):
    """The tcgen05 kernel with one block or two, and a head `size` for it. It must take every call."""
    machine, target, rows = request.param
    attention = load_attention(monkeypatch, machine, target)
    if not attention.addons:
        pytest.skip("tcgen05 needs compute capability 10.0 or 10.3")
    attention.override(family="tcgen05", rows=int(rows))
    attention.size = 64 if rows == "256" else 128
    yield attention
    assert {(plan.tile.family, plan.tile.rows) for plan in attention.plans} == {("tcgen05", int(rows))}


@pytest.fixture(params=[1, 3], ids=["unsplit", "split"])
def splits(request):
    return request.param


@pytest.fixture
def host(monkeypatch):
    """For tests of the host side alone."""
    return cpu_attention(monkeypatch, "8.0")
