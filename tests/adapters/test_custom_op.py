"""`ptxwheel.torch.custom_op`, with fattn as the kernel. examples/rmsnorm has tests of its own."""

import copy

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
from torch import Tensor

import ptxwheel.torch
from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from ptxwheel.torch import custom_op
from tests.support.torch_reference import assert_close, attend, random


@custom_op(
    "tests::pool", kernel="fattn", package="ptxwheel", fake=lambda x, gain, *, causal: x.new_empty(x.shape)
)
def pool(fattn, x: Tensor, gain: Tensor, *, causal: bool = True) -> Tensor:
    return fattn(x, x, x, causal=causal) * gain


@pool.register_backward
def _gain_only(gradient, x, gain, *, causal, result):
    assert causal is True
    return None, (gradient * result / gain).sum()


@custom_op("tests::pool_into", kernel="fattn", package="ptxwheel", mutates="out")
def pool_into(fattn, x: Tensor, out: Tensor) -> None:
    fattn(x, x, x, out=out)


@custom_op(
    "tests::pool_list", kernel="fattn", package="ptxwheel", fake=lambda qkv, scale: torch.empty_like(qkv[0])
)
def pool_list(fattn, qkv: list[Tensor], scale: float = 1.0) -> Tensor:
    return fattn(*qkv, scale=scale)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_gets_the_arguments_and_the_result(device, compiled):
    x, gain = random(1, 4, 2, 8), torch.tensor(2.0, requires_grad=True)
    out = (torch.compile(pool, fullgraph=True, backend="aot_eager") if compiled else pool)(x, gain)
    expected = attend(x, x, x, causal=True)[0]
    assert_close(out, 2 * expected)
    assert torch.autograd.grad(out.sum(), gain)[0].item() == pytest.approx(expected.sum().item(), abs=0.05)


def test_no_gradient_is_dropped_silently(device):
    x = random(1, 4, 2, 8).requires_grad_()
    with pytest.raises(UnsupportedError, match="gives no gradient for x"):
        pool(x, torch.tensor(2.0)).sum().backward()
    with pytest.raises(UnsupportedError, match="tests::pool_list has no backward pass"):
        pool_list([x.detach(), x, x.detach()]).sum().backward()
    with pytest.raises(UnsupportedError, match="writes in place"):
        pool_into(x, torch.empty_like(x))


def test_a_compiled_graph_sees_a_write(device):
    def layer(x):
        out = torch.zeros_like(x)
        pool_into(x, out=out)
        return out + 1

    x = random(1, 4, 2, 8)
    assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), attend(x, x, x)[0] + 1)
    assert copy.deepcopy(pool_into) is pool_into


def test_mistakes_are_named(monkeypatch):
    def no_kernel(x: Tensor, y: Tensor) -> Tensor: ...
    def untyped(kernel, x) -> None: ...
    def shapeless(kernel, x: Tensor) -> Tensor: ...

    for function, message in ((no_kernel, "kernel first"), (untyped, "annotation"), (shapeless, "fake=")):
        with pytest.raises(ArgumentError, match=message):
            custom_op(f"tests::{function.__name__}", kernel="fattn")(function)
    with pytest.raises(ArgumentTypeError, match="takes torch tensors"):
        pool([1.0], 2.0)
    monkeypatch.delenv("PTXWHEEL_DEVICE", raising=False)
    with pytest.raises(ArgumentError, match="in host memory"):
        pool(random(1, 4, 2, 8), torch.tensor(2.0))


def test_the_cpu_devices_settings_are_followed_within_a_process(monkeypatch):
    @custom_op("tests::target", kernel="fattn", package="ptxwheel", fake=lambda x: None)
    def target(fattn, x: Tensor) -> int:
        assert fattn is ptxwheel.torch.kernel()
        return fattn.arch.major

    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    for major, multiprocessors in (7, 3), (9, 3), (9, 5), (7, 3):
        monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", str(multiprocessors))
        monkeypatch.setenv("PTXWHEEL_CPU_ARCH", f"{major}.0")
        assert target(torch.zeros(1)) == major
    monkeypatch.delenv("PTXWHEEL_DEVICE")
    with pytest.raises(ArgumentError, match="in host memory"):
        target(torch.zeros(1))
