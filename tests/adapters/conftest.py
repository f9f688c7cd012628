"""Each test that takes `device` runs twice: on CPU tensors over the CPU harness, and on a GPU."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    import torch

    from tests.adapters.on_cpu import route_to_harness

    if request.param == "cpu":
        route_to_harness(monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(request.param):
        yield request.param
