"""torch tensors on the fake driver, where a CPU tensor claims to be on a GPU."""

import pytest

pytest.importorskip("torch", reason="these arrays are torch's")

import torch

from ptxwheel import ArgumentError, ArgumentTypeError, UnsupportedError
from tests.fake_driver import inside, on_fake_driver
from tests.launch.kernels import doubled, run_saxpy, tiny_module


class OnGpu(torch.Tensor):
    is_cuda = True

    def get_device(self):
        return vars(self).get("gpu", 0)

    def new_empty(self, *arguments, **options):
        tensor = super().new_empty(*arguments, **options)
        inside.adopt(tensor.data_ptr(), tensor.nbytes, 0)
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
    assert [call["stream"] for call in inside.calls("cuStreamWaitEvent")] == [side]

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
