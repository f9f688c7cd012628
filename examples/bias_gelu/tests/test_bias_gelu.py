"""The extension against torch's own GELU: on a GPU if there is one, and else on ptxwheel's CPU device."""

import os

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["PTXWHEEL_DEVICE"] = DEVICE  # before the import, which registers the operators

from bias_gelu import bias_gelu, forward  # noqa: E402


def inputs(dtype=torch.float32):
    torch.manual_seed(0)
    x, bias = (torch.randn(shape, dtype=dtype, device=DEVICE) for shape in [(7, 3, 150), (150,)])
    return x.transpose(0, 1).requires_grad_(), bias.requires_grad_()


def with_gradients(function, x, bias):
    y = function(x, bias)
    return y, *torch.autograd.grad(y.sum(), (x, bias))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_results_and_gradients_agree_with_torch(dtype, approximate):
    def exact(x, bias):
        return torch.nn.functional.gelu(x.double() + bias.double(), approximate=approximate).to(dtype)

    found = with_gradients(
        lambda x, bias: bias_gelu(x, bias, approximate=approximate == "tanh"), *inputs(dtype)
    )
    torch.testing.assert_close(found, with_gradients(exact, *inputs(dtype)))


def test_keywords_defaults_and_empty_tensors():
    x, bias = inputs()
    torch.testing.assert_close(forward(x), torch.nn.functional.gelu(x))
    assert torch.equal(forward(bias=bias, x=x, approximate=True), bias_gelu(x, bias, approximate=True))
    assert forward(x[:0], bias).shape == (0, 7, 150)


def test_torch_compile_traces_the_operators():
    compiled = torch.compile(bias_gelu, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *inputs()), with_gradients(bias_gelu, *inputs()))


@pytest.mark.parametrize("function", [bias_gelu, forward])
def test_errors_arrive_with_their_messages(function):
    x, bias = inputs()
    with pytest.raises(RuntimeError, match=r"bias has shape \[3\], but x has \[3, 7, 150\]"):
        function(x, bias[:3])
    with pytest.raises(RuntimeError, match="not implemented for 'Int'"):
        function(x.int())


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_cuda_graph_replays_it():
    x, graph = torch.zeros(4, 40, device="cuda"), torch.cuda.CUDAGraph()
    forward(x)
    with torch.cuda.graph(graph):
        y = forward(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, torch.nn.functional.gelu(x))
