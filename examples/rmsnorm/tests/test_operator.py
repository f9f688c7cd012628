"""The torch operator against torch's own RMSNorm: on the CPU device, and on a GPU if there is one."""

import pytest

pytest.importorskip("torch", reason="the operator needs torch")

import torch
from rmsnorm.torch import rms_norm

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def inputs(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")  # without this, a CPU tensor is an error
    torch.manual_seed(0)
    return [torch.randn(shape, device=request.param, requires_grad=True) for shape in [(2, 3, 40), (40,)]]


@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients_agree_with_torch(inputs, compiled):
    def layer(x, weight):
        return rms_norm(x.transpose(0, 1), weight, eps=0.01, add_one=True).sin()

    x, weight = inputs
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x, weight)
    expected = torch.nn.functional.rms_norm(x.transpose(0, 1), [40], weight + 1, 0.01).sin()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (out, expected)))


def test_torch_accepts_the_operator(inputs):
    assert set(torch.library.opcheck(rms_norm.operator, inputs).values()) == {"SUCCESS"}


@needs_gpu
def test_a_cuda_graph_replays_it():
    x, weight, graph = (
        torch.zeros(4, 40, device="cuda"),
        torch.rand(40, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        out = rms_norm(x, weight)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [40], weight, 1e-6))
