"""Runs the real kernel sources, through the real planner, on the CPU. docs/testing.md describes it."""

import dataclasses

from ptxwheel.devices.properties import nominal_device
from ptxwheel.targets import Target, parse_target
from tests.harness.attention import HostAttention
from tests.harness.program import KernelFault

__all__ = ["KernelFault", "host_attention"]


def host_attention(monkeypatch, target="8.0", arch=None, **limits):
    """A FlashAttention for NumPy arrays and CPU torch tensors.

    It runs `target`'s modules on a typical GPU of `arch` (by default the target's own), with any of
    its `limits` replaced, such as `multiprocessors=3`.
    """
    device = nominal_device(Target(*parse_target(arch or target).capability))
    return HostAttention(parse_target(target), dataclasses.replace(device, index=0, **limits))
