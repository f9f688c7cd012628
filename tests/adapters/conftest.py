"""Each test that takes `device` runs twice: on CPU tensors over the CPU device, and on a GPU."""

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    import torch

    if request.param == "cpu":
        monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
        monkeypatch.setenv("PTXWHEEL_CPU_MULTIPROCESSORS", "3")
    elif not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(request.param):
        yield request.param
