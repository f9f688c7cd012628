"""Sends the adapters' CPU tensors to the real kernel sources on the CPU harness."""

from ptxwheel.torch import operators
from tests.harness import host_attention

CPU = -1  # what `Tensor.get_device()` gives there


def route_to_harness(monkeypatch):
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    kernel = host_attention(monkeypatch)
    monkeypatch.setitem(operators._kernels, CPU, kernel)
    return kernel
