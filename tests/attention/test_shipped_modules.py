"""The PTX that ships has the sizes that the harness tests, and the assembler finds it sound."""

import pytest

from ptxwheel import load_kernel
from ptxwheel.bundle.signature import block_size
from ptxwheel.targets import parse_target
from tests.attention.conftest import MATRIX
from tests.harness.attention import programs


def shipped(monkeypatch, target):
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    return load_kernel("fattn", arch=target)


@pytest.mark.parametrize("target", MATRIX)
def test_the_harness_runs_what_ships(monkeypatch, target):
    fattn, on_cpu = shipped(monkeypatch, target), programs(parse_target(target))
    assert sorted(fattn.modules) == sorted(on_cpu)
    for name, (_, program) in on_cpu.items():
        info = fattn.info(name)
        assert info.exports == program.exports
        assert {
            kernel: block_size(each.parameters) for kernel, each in info.functions.items()
        } == program.parameter_bytes


@pytest.mark.parametrize("target", MATRIX)
def test_no_module_spills(monkeypatch, target):
    fattn = shipped(monkeypatch, target)
    spills = {
        name: each.spill_bytes for name in fattn.modules for each in fattn.info(name).functions.values()
    }
    assert spills == dict.fromkeys(fattn.modules, 0)
