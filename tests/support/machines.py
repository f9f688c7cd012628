"""The targets that tests run on, on the CPU device, on Vulkan and on a GPU."""

import tomllib
from pathlib import Path

import pytest

from ptxwheel import driver
from ptxwheel.targets import parse_target
from tests.support.on_cpu import cpu_attention
from tests.support.on_gpu import GpuAttention
from tests.support.on_vulkan import vulkan_attention

_LISTED = tomllib.loads((Path(__file__).parents[2] / "arch_matrix.toml").read_text())["targets"]
MATRIX = [each for each in _LISTED if parse_target(each).format == "ptx"]

# One for each distinct set of sources or shared-memory limit. The others compile to the same code.
CPU_TARGETS = ["5.0", "7.5", "8.0", "8.6", "9.0a"]
CPU_FAMILIES = [
    ("5.0", "simt"), ("7.5", "decode"), ("7.5", "prefill"),
    ("8.0", "decode"), ("8.0", "prefill"), ("9.0a", "wgmma"), ("10.0", "tcgen05"),
]  # fmt: skip


def families_of(target):
    if parse_target(target).capability < (7, 5):
        return ["simt"]
    return ["wgmma"] if target == "9.0a" else ["decode", "prefill", *["tcgen05"] * (target == "10.0")]


def on_machine(machine, *case):
    marks = [] if machine == "cpu" else [getattr(pytest.mark, machine)]
    name = "-".join(filter(None, (machine, *case)))
    return pytest.param((machine, *case), id=name, marks=marks)


def load_attention(monkeypatch, machine, target):
    monkeypatch.setenv("PTXWHEEL_TUNING", "off")
    if machine == "vulkan":
        return vulkan_attention(monkeypatch)
    if machine == "cpu":
        # So few that even small cases give each persistent block several work items.
        return cpu_attention(monkeypatch, target, multiprocessors=3)
    if not parse_target(target).runs_on(driver.device(0).arch):
        pytest.skip(f"{driver.device(0).name} cannot run target {target}")
    monkeypatch.setenv("PTXWHEEL_TARGET", target)
    return GpuAttention()
