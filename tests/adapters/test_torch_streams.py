"""torch tensors on the fake driver, where a CPU tensor claims to be on a GPU."""

import pytest

pytest.importorskip("torch", reason="these arrays are torch's")

import torch

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError, arrays
from ptxwheel.bundle import SourceParameter
from tests.support.fake_driver import inside, on_fake_driver
from tests.support.tiny_kernels import INFO, cubin, doubled, module_of, run_saxpy, tiny_module


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return vars(self).get("gpu", 0)

    def new_empty(self, *arguments, **options):
        tensor = super().new_empty(*arguments, **options)
        inside.adopt(tensor.data_ptr(), tensor.nbytes, 0)
        inside.forget_calls()  # so the calls that remain came after the tensor was made, and perhaps filled
        return tensor


@on_fake_driver(devices=["8.0", "8.0"])
def test_streams_results_and_refusals():
    inside.set_device(0)
    current, side = inside.new_stream(), inside.new_stream()
    torch._C._cuda_getCurrentRawStream = lambda device: current
    saxpy, seen = tiny_module().function("saxpy"), inside.watch_launches(run_saxpy)
    x = torch.arange(8.0).as_subclass(OnGpu)[4:]

    assert doubled(saxpy, x).tolist() == [8, 10, 12, 14]
    assert seen[-1].stream == current
    assert not inside.calls("cuEventRecord", "cuMemAllocFromPoolAsync"), "torch's allocator keeps the order"

    assert doubled(saxpy, x, side).tolist() == [8, 10, 12, 14]
    assert seen[-1].stream == side
    assert inside.calls("cuEventRecord")[0]["stream"] == current
    assert {call["stream"] for call in inside.calls("cuStreamWaitEvent")} == {side}

    elsewhere = x.clone()
    elsewhere.gpu = 1
    for y, error, message in (
        (elsewhere, ArgumentError, "argument 4 of saxpy is on GPU 1"),
        (torch.ones(4), ArgumentError, "argument 4 of saxpy is in host memory"),
        (x.clone().requires_grad_(), UnsupportedError, "requires a gradient"),
        (torch._neg_view(x), ArgumentTypeError, "lazy view"),
    ):
        with pytest.raises(error, match=message):
            saxpy(4, 2.0, x, y, grid=1, block=32)
    assert len(seen) == 2


def on_current_stream():
    """Returns torch's stream, and another."""
    inside.set_device(0)
    current, side = inside.new_stream(), inside.new_stream()
    torch._C._cuda_getCurrentRawStream = lambda device: current
    return current, side


def waits():
    """(the stream waited for, the one that waited) for each wait since the last tensor was made."""
    recorded = {call["event"]: call["stream"] for call in inside.calls("cuEventRecord")}
    return [(recorded[call["event"]], call["stream"]) for call in inside.calls("cuStreamWaitEvent")]


@on_fake_driver()
def test_another_stream_waits_for_what_torch_does_in_the_middle_of_a_call():
    """With deterministic algorithms, torch fills each new tensor with NaN on its own stream."""
    current, side = on_current_stream()
    x = torch.arange(8.0).as_subclass(OnGpu)
    with arrays.scope_for(x, "x", side) as scope:
        scope.view(x, "x")
        for make in (
            lambda: scope.empty((8,), "float32"),
            lambda: scope.workspace(256),
            lambda: scope.view(x.new_empty(8).copy_(x), "a copy"),
        ):
            make()
            assert waits() == [(current, side)]


@on_fake_driver()
def test_a_launch_raises_the_version_of_each_tensor_that_it_may_write():
    _, side = on_current_stream()
    types = "int", "float", "const float*", "float*"
    info = INFO.functions["saxpy"]._replace(source_parameters=[SourceParameter("", each) for each in types])
    saxpy = module_of(cubin(80), info=INFO._replace(functions={"saxpy": info})).function("saxpy")
    x, y = [torch.ones(4).as_subclass(OnGpu) for _ in range(2)]
    for count, stream in enumerate((None, side), start=1):
        saxpy(4, 2.0, x, y, grid=1, block=32, stream=stream)
        assert (x._version, y._version) == (0, count)
    for count, stream in enumerate((None, side), start=1):
        with arrays.scope_for(y, "y", stream) as scope:
            scope.view(y, "y")
            scope.view(x, "x", writable=True)
        assert (x._version, y._version) == (count, 2)
