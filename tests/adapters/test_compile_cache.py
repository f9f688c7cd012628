"""A corrected operator gives the corrected result, though `torch.compile`'s disk cache holds the old one.

The graphs hold nothing but custom operators, so Inductor needs no C++ compiler for them.
"""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="the adapters need torch")

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import ptxwheel.torch
from ptxwheel.torch import attention, custom_op
from tests.support.torch_reference import gradients, learned

ON_FATTN = {"kernel": "fattn", "package": "ptxwheel"}


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    """Each `with new_run():` starts as a new process would, over the same disk cache."""
    monkeypatch.setenv("PTXWHEEL_DEVICE", "cpu")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))

    @contextlib.contextmanager
    def run():
        torch.compiler.reset()
        counters.clear()
        with (
            torch._functorch.config.patch(enable_autograd_cache=True),
            torch._inductor.config.patch(unsafe_marked_cacheable_functions={}),
        ):
            yield

    return run


@custom_op("tests::times", **ON_FATTN, fake=lambda x, factor: torch.empty_like(x))
def times(fattn, x: Tensor, factor: float) -> Tensor:
    return x * factor


@pytest.mark.parametrize("way", ["plain", "checkpoint", "torch.ops"])
def test_a_corrected_backward_pass(new_run, way):
    """Only a variable changes, which no digest of source code would see."""
    layer = {
        "plain": lambda x: times(x, 3.0),
        "checkpoint": lambda x: checkpoint(times, x, 3.0, use_reentrant=False),
        "torch.ops": lambda x: torch.ops.tests.times(x, 3.0),
    }[way]
    slopes = []
    times.register_backward(lambda gradient, x, factor: times(gradient, slopes[-1]))
    for slope in (2.0, 3.0, 3.0):
        slopes.append(slope)
        with new_run():
            x = torch.ones(4, requires_grad=True)
            torch.compile(layer, fullgraph=True)(x).backward(torch.ones(4))
        assert x.grad.tolist() == [slope] * 4
    assert counters["inductor"]["fxgraph_cache_hit"] == 2, "the generated code is still cached"


def test_a_corrected_list_of_writes(new_run):
    def fill(fattn, x: Tensor, y: Tensor) -> None:
        y.fill_(7)

    def layer(x, y):
        torch.ops.tests.fill(times(x, 1.0), y)  # dead code, if it writes only its first argument
        return times(y, 1.0)

    for mutates in ("x", "y"):
        operator = custom_op("tests::fill", **ON_FATTN, mutates=mutates)(fill)
        with new_run():
            out = torch.compile(layer, fullgraph=True)(torch.zeros(4), torch.zeros(4))
        del operator
    assert out.tolist() == [7] * 4


def test_a_corrected_fake(new_run, tmp_path):
    def repeat(fattn, x: Tensor) -> Tensor:
        return x.repeat(2)

    def compiled_with(size):
        path = tmp_path / f"fake_{size}.py"
        path.write_text(f"def fake(x):\n    return x.new_empty({size})\n")
        operator = custom_op("tests::repeat", **ON_FATTN, fake=runpy.run_path(path)["fake"])(repeat)
        return torch.compile(lambda x: operator(x), fullgraph=True)

    with new_run(), pytest.raises(AssertionError, match="size"):
        compiled_with(4)(torch.ones(4))
    with new_run():
        assert compiled_with(8)(torch.ones(4)).tolist() == [1] * 8


def test_attention_is_cached_whole(new_run):
    q = learned(1, 4, 1, 8)
    k, v = learned(1, 4, 1, 8), learned(1, 4, 1, 8)
    for hits in (0, 1):
        with new_run():
            found = gradients(torch.compile(attention, fullgraph=True)(q, k, v), k)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        assert torch.equal(found[0], gradients(attention(q, k, v), k)[0])


PROGRAM = """
import torch
from ptxwheel.torch import attention

tensors = [torch.randn(1, 4, 1, 8).half().requires_grad_() for _ in range(3)]
compiled, eager = [
    torch.autograd.grad(call(*tensors), tensors, tensors[0].detach())
    for call in (torch.compile(attention, fullgraph=True), attention)
]
assert all(map(torch.equal, compiled, eager))
"""


def test_an_edit_of_ptxwheels_own_backward_pass(new_run, tmp_path):
    copy = tmp_path / "site" / "ptxwheel"
    shutil.copytree(Path(ptxwheel.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (source,) = (copy / "torch").rglob("gradients.py")
    right = source.read_text()
    wrong = right.replace('"k": dk, "v": dv', '"k": (dv), "v": dk')
    assert wrong != right
    for text in (wrong, right):
        source.write_text(text)
        environment = {**os.environ, "PYTHONPATH": str(copy.parent)}
        subprocess.run([sys.executable, "-c", PROGRAM], env=environment, cwd=tmp_path, check=True)
