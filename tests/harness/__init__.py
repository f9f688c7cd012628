"""Runs the real kernel sources, through the real planner, on the CPU. docs/testing.md describes it."""

import dataclasses

from ptxwheel import arrays, driver
from ptxwheel.architectures import nominal_device
from ptxwheel.targets import Target, parse_target
from tests.harness.attention import HostAttention
from tests.harness.program import KernelFault
from tests.harness.scope import HostScope, zero
from tests.harness.tensor_map import HostTensorMap

__all__ = ["KernelFault", "host_attention"]


def host_attention(monkeypatch, target="8.0", arch=None, **limits):
    """A FlashAttention for NumPy arrays and CPU torch tensors.

    It runs `target`'s modules on a typical GPU of `arch` (by default the target's own), with any of
    its `limits` replaced, such as `multiprocessors=3`.
    """
    monkeypatch.setattr(arrays, "scope_for", HostScope)
    monkeypatch.setattr(driver, "zero", zero)
    monkeypatch.setattr(driver, "TensorMap", HostTensorMap)
    device = nominal_device(Target(*parse_target(arch or target).capability))
    return HostAttention(parse_target(target), dataclasses.replace(device, index=0, **limits))
