"""`pytest -p ptxwheel.cuda_on_cpu` runs tests that were written for a GPU on the CPU device.

A tensor that they put on "cuda" is made on the CPU. torch's own code is still told that there is no GPU.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch

from ptxwheel import environment


def _on_cpu(device: object) -> object:
    names_gpu = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    return "cpu" if names_gpu else device


class _CudaAsCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = dict(keywords or {})
        if "device" in keywords:
            keywords["device"] = "cpu" if isinstance(keywords["device"], int) else _on_cpu(keywords["device"])
        if function is torch.Tensor.to:
            arguments = map(_on_cpu, arguments)
        return function(*arguments, **keywords)


def _outside_torch(original: Callable[..., object], answer: Callable[..., object]) -> Callable[..., object]:
    def ask(*arguments: object, **keywords: object) -> object:
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "torch"
        return (original if is_torchs else answer)(*arguments, **keywords)

    return ask


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before conftest.py, which may import the extension."""
    undoing = contextlib.ExitStack()
    early_config.add_cleanup(undoing.close)
    patch = undoing.enter_context(pytest.MonkeyPatch.context())
    patch.setenv(environment.DEVICE.name, "cpu")
    is_cuda = _outside_torch(torch.Tensor.is_cuda.__get__, lambda tensor: tensor.is_cpu)
    patch.setattr(torch.Tensor, "is_cuda", property(is_cuda))
    patch.setattr(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        patch.setattr(
            torch.cuda, name, _outside_torch(getattr(torch.cuda, name), lambda *_, it=answer, **__: it)
        )
    undoing.enter_context(_CudaAsCpu())
